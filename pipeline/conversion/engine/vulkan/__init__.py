"""Vulkan: from a graph to a program for our own kernels."""
