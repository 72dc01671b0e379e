"""Stages, their keys and the cache. Nothing here knows what a model is."""
