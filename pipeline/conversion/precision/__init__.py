"""From the float graph to a graph in one precision."""
