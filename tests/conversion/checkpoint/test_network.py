import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.outputs import named_outputs
from pipeline.core.errors import ModelError

Pair = namedtuple("Pair", "score rank")


@dataclasses.dataclass
class Scores:
    loss: int | None
    score: int


@pytest.mark.parametrize(
    ("result", "wanted", "expected"),
    [
        (1, (), {"output": 1}),
        ((1, None, 2), (), {"output_0": 1, "output_2": 2}),
        ({"b": 1, "note": "text", "a": [2, {"c": 3}]}, (), {"b": 1, "a.0": 2, "a.1.c": 3}),
        (Pair(1, 2), (), {"score": 1, "rank": 2}),
        (Scores(None, 2), (), {"score": 2}),
        ({"a": 1, "b": 2, "c": 3}, ("c", 0), {"c": 3, "a": 1}),
        ({"a": [1, 2], "ab": 3}, ("a",), {"a.0": 1, "a.1": 2}),
        ((1, None, 2), (2,), {"output_2": 2}),
        (1, ("score",), {"score": 1}),
        ((1, 2), ("score", "rank"), {"score": 1, "rank": 2}),
    ],
)
def test_outputs_keep_their_names(result, wanted, expected):
    assert list(named_outputs(result, int, wanted).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("result", "wanted"), [({"a": 1}, ("b",)), ((1, 2), ("score",)), ((1, None), (1,)), (Pair(1, 2), (2,))]
)
def test_an_output_that_is_not_there_lists_those_that_are(result, wanted):
    with pytest.raises(ModelError, match="but the model returns"):
        named_outputs(result, int, wanted)


def run(forward, *names):
    """The value of the input at position i is i + 1."""
    module = type("Module", (nn.Module,), {"forward": forward})()
    return Network(module, names).run({name: np.array(i + 1) for i, name in enumerate(names)})["output"]


def three(self, x, mask=None, scale=None):
    return torch.stack([torch.tensor(0) if value is None else value for value in (x, mask, scale)])


@pytest.mark.parametrize(
    ("names", "received"),
    [
        (("x",), [1, 0, 0]),
        (("scale", "x"), [2, 0, 1]),
        (("a", "b", "c"), [1, 2, 3]),
        (("mask", "features"), [2, 1, 0]),
    ],
)
def test_inputs_go_by_name_and_else_in_order(names, received):
    assert run(three, *names).tolist() == received


def test_variadic_and_keyword_only_parameters_are_filled():
    assert run(lambda self, *rest: torch.stack(rest), "a", "b").tolist() == [1, 2]
    assert run(lambda self, x, /, *, k: torch.stack([x, k]), "k", "a").tolist() == [2, 1]
    assert run(lambda self, x, mask=None, **more: more["t"], "x", "t") == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("x", "scales"), "Did you mean scale"),
        (("mask",), "forward.. takes x, mask, scale"),
        (("a", "b", "c", "d"), "forward.. takes x, mask, scale"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(names, message):
    with pytest.raises(ModelError, match=message):
        run(three, *names)


def test_a_failure_in_forward_names_the_inputs_and_the_line():
    with pytest.raises(ModelError, match=r"on x int64\[\].*test_network\.py:\d+"):
        run(lambda self, x: x[3], "x")
