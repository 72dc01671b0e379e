"""Models that generate, as graphs that take and give their cache of keys and values."""
