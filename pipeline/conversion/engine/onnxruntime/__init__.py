"""ONNX Runtime on a CPU, where the graph itself is what is deployed."""
