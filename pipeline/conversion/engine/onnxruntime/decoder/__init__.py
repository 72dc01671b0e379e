"""A decoder with a cache, in the form that ONNX Runtime and onnxruntime-genai run fastest."""
