"""Named rewrites that keep what a graph computes."""
