from importlib.util import find_spec

from tests.support.vulkan import device, vulkan  # noqa: F401

collect_ignore = [] if find_spec("hypothesis") else ["test_packed.py"]  # as on a bare GPU machine
