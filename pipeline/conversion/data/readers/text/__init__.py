"""Readers of the files that are text: lines, CSV and JSON."""
