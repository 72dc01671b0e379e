"""From a checkpoint to a PyTorch module, and from the module to an ONNX graph."""
