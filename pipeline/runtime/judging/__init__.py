"""Comparing outputs with their reference, and holding the figures to a tolerance."""
