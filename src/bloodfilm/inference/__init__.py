"""Model folders and their graphs. The only layer that imports ONNX Runtime."""
