"""Networks in files: making them from models and from ONNX, and running them on the C++ engine."""
