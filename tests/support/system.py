import os

import psutil
import pytest


def require(found, reason):
    """Skip for a user who lacks a system package; fail in CI, which installs them all."""
    if found:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
