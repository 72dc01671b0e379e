"""From a module and arrays in the caller's memory to files that a zoo can name."""
