"""Keys are a stored format, whatever shortcuts are taken to compute them."""

import hashlib
from dataclasses import dataclass
from typing import Any

from pipeline.stages.base import Stage


@dataclass(frozen=True)
class Example(Stage):
    name = "example"
    libraries = ("no-such-distribution",)

    option: Any


def test_each_part_is_the_digest_of_its_json_even_where_python_takes_values_for_equal():
    for option, text in [(1, "1"), (True, "true"), (1.0, "1.0"), (0.0, "0.0"), (-0.0, "-0.0"), ("1", '"1"')]:
        parts = {
            "option": text,
            "stage version": '["example",1]',
            "library versions": '{"no-such-distribution":null}',
        }
        expected = {name: hashlib.sha256(json.encode()).hexdigest() for name, json in parts.items()}
        assert Example(option).key_parts() == expected
