"""A model that would break the callers of its current release is held back."""

from dataclasses import replace

import pytest

from pipeline.conversion.release.compatibility import input_breaks, output_breaks
from pipeline.core.signature import DimRange, OutputSpec, Signature, TensorSpec
from tests.support.fleet import ran
from tests.support.reports import command


def takes(*profiles, **inputs):
    specs = tuple(TensorSpec(name, *spec) for name, spec in inputs.items())
    ranges = ({dim: DimRange(low, low, high) for dim, (low, high) in each.items()} for each in profiles)
    return Signature(specs, tuple(ranges))


ROWS, IDS = ("float32", ("b", 32)), ("int64", ("b", "s"), (0, 99))
SIZES = {"b": (1, 8), "s": (1, 64)}
OLD = takes(SIZES, x=ROWS, ids=IDS)


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (takes(SIZES, x=ROWS), "input ids is gone"),
        (takes(SIZES, x=ROWS, ids=IDS, mask=IDS), "input mask is new"),
        (takes(SIZES, x=("float16", ("b", 32)), ids=IDS), "input x was float32 and is float16"),
        (takes(SIZES, x=("float32", ("b", 31)), ids=IDS), "input x was [b, 32] and is [b, 31]"),
        (takes(SIZES, x=ROWS, ids=(*IDS[:2], (0, 50))), "input ids had the range [0, 99] and has [0, 50]"),
        (takes({**SIZES, "s": (2, 64)}, x=ROWS, ids=IDS), "axis 1 of ids took 1 to 64 and takes 2 to 64"),
        (takes(SIZES, x=ROWS, ids=("int64", ("b", 64))), "axis 1 of ids took 1 to 64 and takes 64"),
        (
            takes({"b": (1, 64)}, x=ROWS, ids=("int64", ("b", "b"))),
            "axis 1 of ids must now have the size of axis 0 of x",
        ),
        (
            takes({**SIZES, "b": (1, 4)}, {**SIZES, "s": (1, 8)}, x=ROWS, ids=IDS),
            "the profiles no longer cover b 1 to 8, s 1 to 64",
        ),
    ],
)
def test_inputs_that_break_callers(new, said):
    assert input_breaks(OLD, new) == [said]


@pytest.mark.parametrize(
    "new",
    [
        takes(
            {"n": (1, 16), "t": (1, 64)},
            ids=("int64", ("n", "t"), (0, 200)),
            x=("float32", ("n", 32), (0, 1)),
        ),
        takes({**SIZES, "w": (1, 32)}, x=("float32", ("b", "w")), ids=IDS),
        takes({**SIZES, "b": (1, 4)}, {**SIZES, "b": (5, 8)}, x=ROWS, ids=IDS),
    ],
)
def test_inputs_that_take_all_that_the_old_ones_did(new):
    assert input_breaks(OLD, new) == []


def test_a_sum_breaks_callers_only_if_it_is_new():
    def with_mask(axis, **sizes):
        return takes({**SIZES, **sizes}, x=ROWS, ids=IDS, mask=("bool", (axis,)))

    assert input_breaks(with_mask("b + s"), with_mask("s + b")) == []
    assert input_breaks(with_mask("b + s"), with_mask("all", all=(2, 72))) == []
    assert input_breaks(with_mask("all", all=(2, 72)), with_mask("b + s"))[0] == (
        "axis 0 of mask must now have the size of b + s"
    )


def test_outputs_are_compared_as_the_old_callers_see_them():
    def breaks(dtype, shape):
        old = replace(OLD, outputs=(OutputSpec("y", "float32", ("b", 32, None)),))
        new = takes(
            {"n": (1, 8), "t": (1, 64), "w": (1, 32)}, x=("float32", ("n", "w")), ids=("int64", ("n", "t"))
        )
        return list(
            output_breaks(old, replace(new, outputs=(OutputSpec("y", dtype, shape), OutputSpec("extra"))))
        )

    assert breaks("float32", ("n", "w", 5)) == breaks("float32", None) == []
    assert breaks("int64", ("n", "t", 5)) == [
        "output y was float32 and is int64",
        "output y was [b, 32, ?] and is [b, s, 5]",
    ]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"width": 20}, "output y was [batch, 16] and is [batch, 20]"),
        ({"output": "scores"}, "output y is gone"),
        ({"dims": {"batch": [1, 2, 4]}}, "axis 0 of x took 1 to 8 and takes 1 to 4"),
    ],
)
def test_it_is_held_back_until_it_is_accepted(fleet, in_process, change, said):
    fleet.onnx_model("net")
    fleet.run()
    before = fleet.current("net/cpu/fp32")
    fleet.onnx_model("net", **change)
    assert bool(fleet.plan().problems) == ("dims" in change)  # which the zoo alone tells
    (row,) = fleet.run().variants
    assert (row.status, row.deployed_error, fleet.current("net/cpu/fp32")) == ("rejected", None, before)
    assert said in row.error and said in fleet.plan().problems["net/cpu/fp32"]
    assert not ran(fleet.run())
    assert command("run", fleet.save(), "--accept-breaking").exit_code == 0
    assert fleet.current("net/cpu/fp32")["release"] != before["release"] and fleet.run().ok


def test_a_release_that_lost_its_graph_still_has_callers(fleet, in_process):
    fleet.onnx_model("net")
    (fleet.out / fleet.run().variants[0].release / "model.onnx").unlink()
    fleet.onnx_model("net", output="scores")
    assert "output y is gone" in fleet.run().variants[0].error
