"""Proving a model that generates: through its cache, one token at a time, against PyTorch."""
