"""A user's files and functions as the inputs of stages."""
