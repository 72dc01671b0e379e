"""A graph's name in its folder, for code that must not import onnx."""

GRAPH_FILE = "model.onnx"
