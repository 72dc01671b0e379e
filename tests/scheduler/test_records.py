"""A cache record is read whole or not at all."""

import json

from hypothesis import given
from hypothesis import strategies as st

from pipeline.scheduler.cache import Cache

VALUE = {"z": [0.5, None, 'é"value":'], "value": {"a": 1}}


def test_a_record_keeps_its_order_and_one_of_another_format_counts_as_missing(tmp_path, monkeypatch):
    cache = Cache(str(tmp_path))
    cache.write_record("record", VALUE)
    assert json.dumps(cache.read_record("record", dict)) == json.dumps(VALUE)
    assert cache.read_record("record", list) is None
    monkeypatch.setattr("pipeline.scheduler.cache.CACHE_FORMAT", 0)
    assert cache.read_record("record", dict) is None


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_no_changed_byte_goes_unseen(tmp_path_factory, position, change):
    cache = Cache(str(tmp_path_factory.getbasetemp() / "records"))
    cache.write_record("cache/record", VALUE)
    text = bytearray(cache.store.read("cache/record"))
    text[position % len(text)] ^= change
    cache.store.write("cache/record", bytes(text))
    assert cache.read_record("cache/record", dict) is None
