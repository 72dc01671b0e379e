"""Detectors, as models that return final boxes, scores and labels."""
