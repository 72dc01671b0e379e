"""Scoring a model on its task."""
