"""TensorRT 10 and 11, and TensorRT-RTX. Their Python APIs agree, so `trt` here is either module."""
