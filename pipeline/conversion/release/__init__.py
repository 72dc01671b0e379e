"""Deciding what to publish, and publishing it."""
