import time
from types import SimpleNamespace

import pytest


@pytest.fixture
def naps(monkeypatch):
    """The sleeps between retries, which pass at once."""
    naps, start = [], time.monotonic()
    clock = SimpleNamespace(sleep=naps.append, monotonic=lambda: start + sum(naps))
    for module in ("s3", "s3_client", "outage", "hub"):
        monkeypatch.setattr(f"pipeline.store.{module}.time", clock)
    monkeypatch.setattr("botocore.endpoint.time", clock)
    return naps
