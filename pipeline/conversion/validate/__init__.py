"""Measuring a variant against PyTorch, and finding where it went wrong."""
