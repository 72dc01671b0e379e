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


def test_a_machine_with_no_desktop_opens_a_device_without_a_word_and_keeps_its_variables(vulkan, monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    script = """
import os
from pipeline.runtime.runners.vulkan.device import default_device
default_device()
assert "XDG_RUNTIME_DIR" not in os.environ
"""
    done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert "XDG_RUNTIME_DIR" not in done.stderr
