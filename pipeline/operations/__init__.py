"""Looking after an output or a machine."""
