"""The files that both the building and the serving side know by name."""

GRAPH_FILE = "model.onnx"
MANIFEST_FILE = "manifest.json"
SCALARS_FILE = "scalars.json"  # beside a plan: the scalar inputs and outputs, which it has in the shape [1]
