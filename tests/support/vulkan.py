from functools import cache

import pytest

from pipeline.core.errors import FleetError
from tests.support.system import require

NO_LAVAPIPE = "a Vulkan adapter is needed (apt install mesa-vulkan-drivers libvulkan1)"


@cache
def best_device():
    from pipeline.runtime.runners.vulkan.device import default_device

    try:
        return default_device()
    except FleetError:
        return None


@pytest.fixture(scope="session")
def vulkan():
    """The device that the product would choose."""
    require(best_device(), NO_LAVAPIPE)
    return best_device()


@pytest.fixture(scope="session", params=["software", pytest.param("hardware", marks=pytest.mark.gpu)])
def device(request):
    from pipeline.runtime.runners.vulkan.device import VulkanDevice, vulkan_adapters

    best = best_device()
    if request.param == "hardware":
        if best is None or best.is_software:
            pytest.skip("This machine has no Vulkan adapter that is a GPU")
        return best
    require(best, NO_LAVAPIPE)
    if best.is_software:
        return best
    software = [adapter for adapter in vulkan_adapters() if adapter.info["adapter_type"] == "CPU"]
    require(software, NO_LAVAPIPE)
    return VulkanDevice(software[0])
