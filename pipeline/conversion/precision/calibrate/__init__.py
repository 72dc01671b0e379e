"""Statistics of a graph's activations."""
