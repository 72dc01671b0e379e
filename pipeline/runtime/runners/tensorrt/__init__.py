"""Running TensorRT and TensorRT-RTX engines."""
