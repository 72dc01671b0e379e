"""Writing a Triton model repository."""
