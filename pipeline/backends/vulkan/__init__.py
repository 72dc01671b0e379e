"""Dense networks as compute shaders, on any Vulkan adapter."""
