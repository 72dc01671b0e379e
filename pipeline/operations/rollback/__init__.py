"""Going back to earlier releases, of one variant or of a whole model."""
