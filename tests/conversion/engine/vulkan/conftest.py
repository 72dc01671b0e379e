from tests.support.vulkan import device, vulkan  # noqa: F401
