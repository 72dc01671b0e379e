"""Published releases: their files, the pointer to the current one, and the tools that work on them."""
