"""Running a program on a Vulkan adapter, with our own kernels."""
