"""From a source's files to a PyTorch module and its signature."""
