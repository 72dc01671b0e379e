"""ONNX graphs: storing, reading and editing them."""
