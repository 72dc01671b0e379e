import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.runtime.golden_cases import GoldenCase, read_case, write_case
from pipeline.runtime.golden_tensor import DATA_TYPES, GoldenTensor, TensorError
from pipeline.runtime.judging.figures import Figures

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no NVIDIA GPU")


def described(dims, strides, data_type="int32", **fields):
    return {"name": "x", "uid": 1, "dims": dims, "strides": strides, "data_type": data_type, **fields}


def through_a_file(tensor, folder):
    tensor.to_file(folder / "x.bin")
    return GoldenTensor.from_file(folder / "x.bin", json.loads(json.dumps(tensor.to_json())))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
@pytest.mark.parametrize("data_type", DATA_TYPES)
@pytest.mark.parametrize("dims", [(), (0, 3), (2, 3, 4)])
def test_every_type_survives_its_file_and_torch(tmp_path, data_type, dims, device):
    tensor = GoldenTensor.random(dims, data_type, 0, 1 if data_type == "boolean" else 100, name="x", uid=7)
    in_torch = through_a_file(tensor, tmp_path).to_torch(device)
    assert (in_torch.device.type, in_torch.shape) == (device, dims)
    assert in_torch.double().tolist() == tensor.to_numpy().astype(np.float64).tolist()
    back = GoldenTensor.from_torch(in_torch, name="x", uid=7)
    assert back.to_json() == tensor.to_json()
    assert back.to_numpy().tobytes() == tensor.to_numpy().tobytes()


def test_the_file_is_raw_little_endian_storage(tmp_path):
    GoldenTensor.from_numpy(np.array([[1, 2], [3, 4]], ">i4").T).to_file(tmp_path / "a.bin")
    assert (tmp_path / "a.bin").read_bytes() == struct.pack("<4i", 1, 2, 3, 4)
    GoldenTensor.from_torch(torch.tensor([1.0], dtype=torch.bfloat16)).to_file(tmp_path / "b.bin")
    assert (tmp_path / "b.bin").read_bytes() == b"\x80\x3f"


@pytest.mark.parametrize(
    ("strides", "elements", "values"),
    [([1, 2], 4, [[0, 2], [1, 3]]), ([4, 1], 6, [[0, 1], [4, 5]]), ([0, 1], 2, [[0, 1], [0, 1]])],
)
def test_strides_are_honoured_on_reading(tmp_path, strides, elements, values):
    (tmp_path / "x.bin").write_bytes(struct.pack(f"<{elements}i", *range(elements)))
    tensor = GoldenTensor.from_file(tmp_path / "x.bin", described([2, 2], strides))
    assert tensor.to_numpy().tolist() == tensor.to_torch().tolist() == values


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dims", [(3, 3, 4, 5), (3, 3, 1, 5)])
def test_a_channels_last_view_with_an_offset_round_trips(tmp_path, dtype, dims):
    view = torch.randn(dims, dtype=dtype, requires_grad=True).to(memory_format=torch.channels_last)[1:]
    back = through_a_file(GoldenTensor.from_torch(view), tmp_path).to_torch()
    assert torch.equal(back, view) and back.is_contiguous(memory_format=torch.channels_last)
    assert (tmp_path / "x.bin").stat().st_size == view.numel() * view.element_size()


@given(st.permutations(range(3)), st.tuples(st.slices(4), st.slices(5), st.slices(6)), st.booleans())
def test_any_view_keeps_its_values_and_stores_nothing_else(order, slices, broadcast):
    view = np.arange(120, dtype=np.int32).reshape(4, 5, 6)[slices].transpose(order)
    view = np.broadcast_to(view, (2, *view.shape)) if broadcast else view
    tensor = GoldenTensor.from_numpy(view)
    np.testing.assert_array_equal(tensor.to_numpy(), view, strict=True)
    assert tensor.storage_size == view.size


@pytest.mark.parametrize("data_type", ["float", "half", "bfloat16", "double"])
def test_random_floats_are_seeded_and_never_round_out_of_range(data_type):
    def values(seed, **layout):
        return GoldenTensor.random((50, 40), data_type, 0.1, 0.3, seed, **layout).to_numpy().astype(float)

    assert 0.1 <= values(1).min() < 0.11 and 0.29 < values(1).max() <= 0.3
    assert (values(1) == values(1, strides=(1, 50))).all() and (values(1) != values(2)).any()


def test_random_integers_reach_both_ends():
    assert set(GoldenTensor.random([200], "int8", -2, 2).to_numpy().tolist()) == {-2, -1, 0, 1, 2}
    assert (GoldenTensor.random([9], "int64", 2**63 - 2, 2**63 - 1).to_numpy() >= 2**63 - 2).all()


@pytest.mark.parametrize("args", [("uint8", -1, 5), ("half", 0, 1e6), ("float", 2, 1), ("int32", 0.2, 0.8)])
def test_a_range_that_the_type_cannot_hold_is_refused(args):
    with pytest.raises(TensorError, match="is not a range of"):
        GoldenTensor.random([2], *args)


def test_there_is_never_uninitialised_data(tmp_path):
    assert not GoldenTensor.empty([64, 64]).to_numpy().any()
    with pytest.raises(TensorError, match="only a description"):
        GoldenTensor.from_json(described([2], [1])).to_numpy()
    with pytest.raises(TensorError, match=r"x\.bin: No such file"):
        GoldenTensor.from_file(tmp_path / "x.bin", described([2], [1]))
    for length, dims in [(7, [2]), (12, [2]), (8, [2**50])]:
        (tmp_path / "x.bin").write_bytes(bytes(length))
        with pytest.raises(TensorError, match=rf"x\.bin has {length} bytes"):
            GoldenTensor.from_file(tmp_path / "x.bin", described(dims, [1]))


def test_dims_may_be_numpys_and_mistakes_are_tensor_errors(tmp_path):
    tensor = through_a_file(GoldenTensor.empty(np.array([2, 3])), tmp_path)
    assert (tensor.dims, tensor.strides) == ((2, 3), (3, 1))
    with pytest.raises(TensorError, match="whole numbers"):
        GoldenTensor.empty(3)
    with pytest.raises(TensorError, match="Cannot write"):
        tensor.to_file(tmp_path / "absent/x.bin")


def test_a_virtual_tensor_has_no_file(tmp_path):
    tensor = through_a_file(GoldenTensor.empty([2], virtual=True), tmp_path)
    assert tensor.virtual and not list(tmp_path.iterdir())
    with pytest.raises(TensorError, match="is virtual"):
        tensor.to_torch()


@pytest.mark.parametrize(
    "description",
    [{}, [], described([2], [-1]), described([2, 2], [1]), described([1.5], [1]), described([2], [1], "fp4")],
)
def test_a_bad_description_is_refused(description):
    with pytest.raises(TensorError):
        GoldenTensor.from_json(description)


def test_a_case_keeps_names_order_and_types_that_the_format_lacks(tmp_path):
    inputs = {"x": np.array([[-5, 7]], np.int16), "flag": np.array(True)}
    write_case(
        tmp_path, GoldenCase("min", inputs, {"x": np.ones((1, 2), np.float32)}, 1, {"x": Figures(cosine=1)})
    )
    document = json.loads((tmp_path / "min.json").read_text())
    assert (document["inputs"], document["outputs"]) == ([1, 2], [3])
    assert [tensor["data_type"] for tensor in document["tensors"]] == ["int32", "boolean", "float"]
    assert (tmp_path / "min.tensor1.bin").read_bytes() == struct.pack("<2i", -5, 7)
    case = read_case(tmp_path / "min.json")
    assert list(case.inputs) == ["x", "flag"] and case.measured == {"x": Figures(cosine=1)}
    for name, array in inputs.items():
        np.testing.assert_array_equal(case.inputs[name], array, strict=True)
