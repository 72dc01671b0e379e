"""The runtimes that artifacts are built for. Each needs only numpy, onnx and its own library."""
