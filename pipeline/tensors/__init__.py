"""Plain descriptions and files of tensors."""
