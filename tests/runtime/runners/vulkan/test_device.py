import subprocess
import sys


def test_opening_a_device_keeps_the_drivers_llvm_from_other_libraries(vulkan):
    """A worker that has validated a Vulkan model goes on to export others, and Triton has its own LLVM."""
    script = """
import ctypes
from pipeline.runtime.runners.vulkan.device import default_device
default_device()
print(hasattr(ctypes.CDLL(None), "LLVMContextCreate"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
