import msgspec
import pytest

from pipeline.core.errors import ModelError
from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import DimRange, OutputSpec, Signature, TensorSpec, range_of

STEP = Signature(
    (
        TensorSpec("mask", "int64", ("past + new",), (0, 1)),
        TensorSpec("state", "float32", ("past", 4)),
        TensorSpec("tokens", "int64", ("new",)),
    ),
    ({"past": DimRange(1, 6, 9), "new": DimRange(1, 2, 3)},),
    (OutputSpec("present", "float32", ("past + new", None)), OutputSpec("unknown")),
)


def test_a_signature_that_was_stored_without_outputs_opens():
    stored = {
        "inputs": [{"name": "x", "dtype": "int64", "shape": ["batch", 4], "value_range": [0, 9]}],
        "profiles": [{"batch": {"min": 1, "opt": 2, "max": 3}}],
    }
    expected = Signature((TensorSpec("x", "int64", ("batch", 4), (0, 9)),), ({"batch": DimRange(1, 2, 3)},))
    assert msgspec.convert(stored, Signature) == expected


def test_a_stored_dim_that_only_looks_like_a_sum_keeps_its_own_range():
    stored = {
        "inputs": [{"name": "mask", "dtype": "int64", "shape": ["past + 1"], "value_range": None}],
        "profiles": [{"past + 1": {"min": 1, "opt": 2, "max": 3}}],
    }
    assert msgspec.convert(stored, Signature).shapes("max") == {"mask": (3,)}


def test_it_is_saved_whole(tmp_path):
    STEP.save(tmp_path)
    assert Signature.load(tmp_path) == STEP


def test_a_sum_follows_its_terms():
    assert [made_up_inputs(STEP, sizes)["mask"].shape for _, sizes in STEP.cases()] == [(8,), (2,), (12,)]
    assert range_of("past + 1", STEP.profiles[0]) == DimRange(2, 7, 10)


@pytest.mark.parametrize(
    ("mask", "past", "message"),
    [
        (8, 5, r"past \+ new is 7 in state and tokens and 8 in mask"),
        (12, 10, "cannot take past 10, new 2. It was validated for past 1 to 9, new 1 to 3"),
    ],
)
def test_a_call_must_keep_to_the_sum_and_the_profiles(mask, past, message):
    STEP.require_validated({"mask": (7,), "state": (5, 4), "tokens": (2,)})
    with pytest.raises(ModelError, match=message):
        STEP.require_validated({"mask": (mask,), "state": (past, 4), "tokens": (2,)})
