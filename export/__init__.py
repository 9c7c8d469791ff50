"""PyTorch models to ONNX bundles."""
