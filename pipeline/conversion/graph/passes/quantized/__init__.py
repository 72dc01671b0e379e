"""Graphs that come with their own QuantizeLinear and DequantizeLinear nodes."""
