"""The files that both the building and the serving side know by name."""

GRAPH_FILE = "model.onnx"
MANIFEST_FILE = "manifest.json"
