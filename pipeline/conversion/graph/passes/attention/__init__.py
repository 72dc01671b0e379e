"""Recognising attention, and giving it the form that each backend runs best."""
