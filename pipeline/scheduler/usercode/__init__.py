"""Importing a user's code, and watching what it reads."""
