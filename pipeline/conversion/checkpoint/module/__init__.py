"""Building a module, and calling it as a function of named arrays."""
