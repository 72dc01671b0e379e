"""The builder's kernel timings, shared among builds so that each layer shape is timed only once."""

import sys
from typing import Any

from pipeline.conversion.engine.request import SharedFiles
from pipeline.core.errors import StoreError

MAX_BYTES = 64 << 20  # every build reads it twice and writes it once, while it holds a GPU


class TimingCache:
    """Attaches the shared timings to a builder config. Keep it until the build is over."""

    def __init__(self, config: Any, shared: SharedFiles, name: str) -> None:
        self._config = config
        self._shared = shared
        self._name = name
        self._cache = self._read()
        if self._cache is None or not config.set_timing_cache(self._cache, False):
            self._cache = config.create_timing_cache(b"")
            config.set_timing_cache(self._cache, False)

    def save(self) -> None:
        """Add what other builds saved meanwhile, and share the sum. A lost race costs only time."""
        if (latest := self._read()) is not None:
            self._cache.combine(latest, False)
        timings = bytes(self._cache.serialize())
        try:
            # Nothing says which entries are still of use, so a full cache starts again from none.
            self._shared.write_shared(self._name, timings if len(timings) <= MAX_BYTES else b"")
        except StoreError as failure:
            print(f"The timing cache was not saved: {failure}", file=sys.stderr)

    def _read(self) -> Any:
        """None if there is none, or TensorRT cannot make sense of it."""
        try:
            data = self._shared.read_shared(self._name)
        except StoreError as failure:
            print(f"The timing cache was not read: {failure}", file=sys.stderr)
            return None
        return self._config.create_timing_cache(data) if data else None
