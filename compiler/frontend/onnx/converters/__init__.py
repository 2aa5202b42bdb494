"""One function for each ONNX operator that TVM does not translate as voxc needs."""
