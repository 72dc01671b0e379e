"""ONNX graphs: exporting, reading and editing them."""
