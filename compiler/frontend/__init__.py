"""From an ONNX model, a PyTorch module or one operator to a graph."""
