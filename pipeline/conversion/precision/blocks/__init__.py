"""Quantizing only the weights: int4, and the int8 of a model that generates."""
