"""Generating text with a release, one token at a time, without PyTorch."""
