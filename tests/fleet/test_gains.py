import re

import pytest

from pipeline.fleet.gains import warn_where_nothing_is_gained
from tests.support.reports import variant


def row(precision, speedup, size, **fields):
    return variant(precision=precision, speedup=speedup, artifact_bytes=size, **fields)


@pytest.mark.parametrize(
    ("rows", "better"),
    [
        ([row("int8", 0.8, 1000)], {"int8": "fp32"}),
        ([row("int8", 1.05, 950), row("fp32", 1, 1000)], {"int8": "fp32"}),
        ([row("int8", 1.2, 1000)], {}),
        ([row("int8", 0.5, 300)], {}),
        ([row("int8", None, 1000)], {}),
        ([row("int8", 2, 500), row("fp16", 2, 500)], {"int8": "fp16"}),
        ([row("int8", 1, 1000), row("fp16", 1, 1000)], {"int8": "fp32", "fp16": "fp32"}),
        ([row("bf16", 2, 500), row("fp16", 3, 500)], {}),
        ([row("int8", 2, 500), row("fp16", 2, 500, target="other")], {}),
        ([row("int8", 2, 500), row("fp16", 2, 500, status="rejected")], {}),
        ([row("int8", 1, 1000), row("fp32", 1, 1000, status="rejected")], {}),
    ],
)
def test_a_lower_precision_is_told_the_widest_that_serves_as_well(rows, better):
    warn_where_nothing_is_gained(rows, {"cpu": 1000, "other": 1000})
    said = {row.precision: re.search(r"smaller than (\w+)", text)[1] for row in rows for text in row.warnings}
    assert said == better
