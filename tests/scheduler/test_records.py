"""A cache record is read whole or not at all."""

import json

from hypothesis import given
from hypothesis import strategies as st

from pipeline.scheduler.cache import Cache
from pipeline.store.artifact import digest_of

VALUE = {"z": [0.5, None, 'é"value":'], "value": {"a": 1}}


def test_a_record_keeps_its_order_and_the_first_format_is_still_read(tmp_path):
    cache = Cache(str(tmp_path))
    cache.write_record("new", VALUE)
    for name, value in (("old", VALUE), ("damaged", {})):
        cache.store.write(
            name, json.dumps({"format": 1, "sha256": digest_of(VALUE), "value": value}).encode()
        )
    assert json.dumps(cache.read_record("new")) == json.dumps(cache.read_record("old")) == json.dumps(VALUE)
    assert cache.read_record("damaged") is None


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_no_changed_byte_goes_unseen(tmp_path_factory, position, change):
    cache = Cache(str(tmp_path_factory.getbasetemp() / "records"))
    cache.write_record("cache/record", VALUE)
    text = bytearray(cache.store.read("cache/record"))
    text[position % len(text)] ^= change
    cache.store.write("cache/record", bytes(text))
    assert cache.read_record("cache/record") is None
