import json

import pytest

from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Description, Overrides, resolve_signature
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, TensorSpec
from pipeline.zoo.schema import Dim, Input, Preprocess

TEXT = Description(
    inputs=(TensorSpec("ids", "int64", ("batch", "sequence"), (0, 99)),),
    dims={"sequence": DimRange(1, 16, 32)},
    limits={"sequence": 64},
)


def dim(low, usual, high):
    return Dim(min=low, opt=usual, max=high)


def test_the_zoo_overrides_dim_by_dim_in_each_profile():
    overrides = Overrides(dims=({"batch": dim(1, 2, 3)}, {"sequence": dim(33, 40, 64)}))
    assert resolve_signature(TEXT, overrides).profiles == (
        {"batch": DimRange(1, 2, 3), "sequence": DimRange(1, 16, 32)},
        {"batch": DimRange(1, 8, 32), "sequence": DimRange(33, 40, 64)},
    )


def test_a_dim_with_one_size_is_static():
    signature = resolve_signature(TEXT, Overrides(dims=({"sequence": dim(8, 8, 8)},)))
    assert signature.inputs[0].shape == ("batch", 8)
    assert list(signature.profiles[0]) == ["batch"]


def test_the_zoos_inputs_keep_the_sources_value_ranges():
    overrides = Overrides(inputs={"ids": Input(dtype="int32", shape=(1, "sequence"))})
    assert resolve_signature(TEXT, overrides).inputs == (
        TensorSpec("ids", "int32", (1, "sequence"), (0, 99)),
    )


def test_an_unknown_dim_is_an_error_unless_it_came_from_defaults():
    dims = ({"seq": dim(1, 2, 3)},)
    with pytest.raises(ModelError, match=r"has seq.*ids \[batch, sequence\]"):
        resolve_signature(TEXT, Overrides(dims=dims))
    assert "seq" not in resolve_signature(TEXT, Overrides(dims=dims, inherited_dims=("seq",))).profiles[0]


@pytest.mark.parametrize(
    ("description", "overrides", "message"),
    [
        (TEXT, Overrides(dims=({"sequence": dim(1, 2, 65)},)), "at most 64"),
        (Description(), Overrides(), "Add `inputs:`"),
        (Description(), Overrides(inputs={"x": Input(shape=("steps",))}), "steps has no range"),
    ],
)
def test_what_cannot_work_is_refused(description, overrides, message):
    with pytest.raises(ModelError, match=message):
        resolve_signature(description, overrides)


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"image_size": 8, "mean": [0.5]}, {"kind": "image", "size": [8, 8], "mean": [0.5], "std": None}),
        ({"sample_rate": 8000}, {"kind": "audio", "sample_rate": 8000}),
    ],
)
def test_a_factory_model_gets_the_zoos_preprocessing(tmp_path, given, written):
    overrides = Overrides(inputs={"x": Input(shape=("batch", 1, 8, 8))}, preprocess=Preprocess(**given))
    describe(Source(tmp_path, factory=object), overrides, tmp_path / "assets")
    assert json.loads((tmp_path / "assets/preprocess/preprocess.json").read_text()).items() >= written.items()


def test_only_a_model_with_two_towers_may_mix_kinds_of_preprocessing(tmp_path):
    overrides = Overrides(preprocess=Preprocess(image_size=8), tokenizer=tmp_path)
    with pytest.raises(ModelError, match="mixes kinds of data"):
        describe(Source(tmp_path, factory=object), overrides, tmp_path / "assets")
