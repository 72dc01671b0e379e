"""Seeing what a user's code reads, so that its result is reused only while all of that is unchanged."""
