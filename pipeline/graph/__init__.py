"""ONNX graphs: their files, their names, and the passes that rewrite them."""
