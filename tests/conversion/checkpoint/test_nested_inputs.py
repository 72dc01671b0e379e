"""Inputs that forward() takes in dicts, lists, tuples and dataclasses."""

import dataclasses
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import pipeline
from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.module.arguments import call_by_name
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from tests.support.models import loaded, session_of, signature_of, traced


class Pair(NamedTuple):
    left: Tensor
    right: Tensor


@dataclasses.dataclass
class Request:
    pairs: "list[Pair]"
    weight: Tensor | None = None


def received(annotation, *names):
    """The value of the input at position i is i."""

    def forward(self, x):
        return x

    forward.__annotations__ = {"x": annotation} if annotation else {}
    module = type("Module", (nn.Module,), {"forward": forward})()
    return call_by_name(module, names)(module, {name: position for position, name in enumerate(names)})


@pytest.mark.parametrize(
    ("annotation", "names", "expected"),
    [
        (None, "x.a x.b.1 x.b.0", {"a": 0, "b": [2, 1]}),
        (None, "batch.a batch.b", {"a": 0, "b": 1}),
        (None, "x.1", 0),
        ("OnlyForTypeCheckers", "x.0", [0]),
        (tuple[Tensor, Tensor | None, Tensor | None], "x.0", (0, None, None)),
        (tuple[Pair, ...], "x.0.right x.0.left x.1.0 x.1.1", (Pair(1, 0), Pair(2, 3))),
        (dict[str, Tensor], "x.0", {"0": 0}),
        (OrderedDict[int, Tensor], "x.7", OrderedDict({7: 0})),
        ("Request | None", "x.pairs.0.left x.pairs.0.right", Request([Pair(0, 1)])),
    ],
)
def test_dotted_inputs_arrive_as_the_annotation_says(annotation, names, expected):
    assert repr(received(annotation, *names.split())) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "names", "message"),
    [
        (Request, "x.weight", "Request has pairs, weight"),
        (Pair, "x.left x.rihgt", "Pair has left, right"),
        (list[Tensor], "x.first", "takes x as a list"),
        (None, "x x.a", "both x and x.a"),
    ],
)
def test_names_that_do_not_fit_the_container_are_refused(annotation, names, message):
    with pytest.raises(ModelError, match=message):
        received(annotation, *names.split())


class Mixer(nn.Module):
    def forward(self, features: dict[str, Tensor], xs: list[Tensor], pair: tuple[Tensor, Tensor]):
        return features["user"] - 2 * features["item"] + xs[0] * xs[1] + 3 * pair[0] - pair[1]


NAMES = ("features.user", "features.item", "xs.0", "xs.1", "pair.0", "pair.1")


def nested(flat):
    user, item, first, second, left, right = (flat[name] for name in NAMES)
    return {"features": {"user": user, "item": item}, "xs": [first, second], "pair": (left, right)}


FLAT = dict(zip(NAMES, np.random.default_rng(0).standard_normal((6, 16, 4), "float32"), strict=True))
EXPECTED = Mixer()(**nested(FLAT))


def test_a_scripted_module_takes_them(tmp_path):
    torch.jit.script(Mixer()).save(tmp_path / "model.pt")
    signature = signature_of(**dict.fromkeys(NAMES, ("batch", 4)))
    session = session_of(traced(loaded(tmp_path, None, signature), signature, tmp_path), tmp_path)
    np.testing.assert_allclose(session(FLAT)["output"], EXPECTED, atol=1e-6)


def test_an_exported_program_takes_its_own_names_or_dotted_ones(tmp_path):
    features, xs, pair = nested({name: torch.tensor(array) for name, array in FLAT.items()}).values()
    program = torch.export.export(Mixer(), (features, xs), {"pair": pair})
    torch.export.save(program, tmp_path / "model.pt2")
    signature = describe(Source(tmp_path), Overrides(), tmp_path)
    own = {name.replace(".", "_"): FLAT[name] for name in NAMES}
    assert [spec.name for spec in signature.inputs] == list(own)
    np.testing.assert_allclose(loaded(tmp_path, None, signature).run(own)["output"], EXPECTED, atol=1e-6)
    network = loaded(tmp_path, None, signature_of(**dict.fromkeys(NAMES, (16, 4))))
    np.testing.assert_allclose(network.run(FLAT)["output"], EXPECTED, atol=1e-6)


CODE = """
import dataclasses, torch

@dataclasses.dataclass
class Features:
    user: torch.Tensor
    items: list[torch.Tensor]

class Net(torch.nn.Module):
    def forward(self, features: "Features"):
        return features.user - 2 * features.items[0]
"""


def test_a_release_takes_them_dotted_or_nested(fleet, in_process):
    (fleet.folder / "nets.py").write_text(CODE)
    torch.save({}, fleet.folder / "m.pt")
    inputs = {"features.user": ["batch", 4], "features.items.0": ["batch", 4]}
    fleet.models["m"] = {"name": "m", "source": "m.pt", "architecture": "nets.py:Net", "inputs": inputs}
    assert [row.status for row in fleet.run().variants] == ["validated"]
    user, item = FLAT["features.user"], FLAT["features.item"]
    with pipeline.load(fleet.out / "models/m/cpu/fp32") as model:
        for given in (
            {"features.user": user, "features.items.0": item},
            {"features": {"user": user, "items": [item]}},
        ):
            np.testing.assert_allclose(model(given)["output"], user - 2 * item, atol=1e-6)
