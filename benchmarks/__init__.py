"""voxc beside PyTorch, ONNX Runtime and OpenVINO. Run `python -m benchmarks --help`."""
