"""Lowering a float graph to fp16, bf16, int8 or fp8, from what calibration data shows of it."""
