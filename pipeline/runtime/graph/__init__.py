"""What both sides do with ONNX graphs: storing them, and knowing their operators."""
