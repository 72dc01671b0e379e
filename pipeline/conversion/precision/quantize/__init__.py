"""int8 and fp8: scales, smoothing and Q/DQ."""
