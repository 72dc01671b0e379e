"""Choosing samples, and stacking them into batches."""
