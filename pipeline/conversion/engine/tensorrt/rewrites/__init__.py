"""What TensorRT lacks, written with operators that it has.

These run once the precision is settled, so that coordinates and sums stay in fp32.
"""
