import pickle

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pipeline.core.errors import FleetError
from pipeline.runtime.runners.vulkan.packed import PackedLinear
from tests.support.backend_graphs import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz.*deprecated")

sizes = st.integers(1, 19)
batches = st.sampled_from([(), (1,), (3,)])


def values(shape, dtype, seed=0):
    if np.dtype(dtype).kind == "f":
        return normal(*shape, seed=seed).astype(dtype)
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@st.composite
def layers(draw):
    """The shapes of an input, a weight and a bias that go together."""
    batch, rows, depth, width = draw(batches), draw(sizes), draw(sizes), draw(sizes)
    leading = draw(st.sampled_from([(), (1,), batch, (2, 1), (2, *batch)]))
    biases = [None, (), (1,), (width,), (1, width), (rows, 1), (*batch, 1, width), (*batch, rows, width)]
    return (*leading, rows, depth), (*batch, depth, width), draw(st.sampled_from(biases))


@given(batches, sizes, sizes, st.sampled_from(["float32", "float16", "float64", "int8"]))
def test_each_element_is_where_the_layout_says_and_the_rest_is_zero(batch, depth, width, dtype):
    weight = values((*batch, depth, width), dtype)
    matrices = weight.reshape(-1, depth, width)
    expected = np.zeros((len(matrices), 4, -(-depth // 2), -(-width // 2)), dtype)
    for h, w in np.ndindex(depth, width):
        expected[:, 2 * (h % 2) + w % 2, h // 2, w // 2] = matrices[:, h, w]
    np.testing.assert_array_equal(PackedLinear(weight).packed_weight, expected, strict=True)


@given(layers(), st.sampled_from(["float32", "float64", "int8"]))
def test_unpacking_gives_back_exactly_what_was_packed(shapes, dtype):
    _, weight_shape, bias_shape = shapes
    weight, bias = values(weight_shape, dtype), None if bias_shape is None else normal(*bias_shape)
    layer = PackedLinear(weight, bias)
    assert (layer.weight_sizes, layer.has_bias) == (weight_shape, bias is not None)
    unpacked_weight, unpacked_bias = layer.unpack()
    np.testing.assert_array_equal(unpacked_weight, weight, strict=True)
    if bias is None:
        assert unpacked_bias is None
        assert not layer.packed_bias.any()
    else:
        np.testing.assert_array_equal(unpacked_bias, bias, strict=True)


@settings(max_examples=150)
@given(layers(), st.sampled_from(["float32", "int8"]))
@example(((7,), (7, 3), (3,)), "float32")
@example(((7,), (2, 7, 3), (3,)), "float32")
@example(((0, 7), (7, 3), None), "float32")
@example(((2, 0, 7), (2, 7, 3), None), "float32")
def test_running_gives_the_product_plus_the_bias(vulkan, shapes, dtype):
    x, weight = normal(*shapes[0]), values(shapes[1], dtype, seed=1)
    bias = None if shapes[2] is None else normal(*shapes[2], seed=2)
    expected = x @ weight.astype(np.float32) + (0 if bias is None else bias)
    atol = 1e-3 if dtype == "int8" else 1e-5
    np.testing.assert_allclose(PackedLinear(weight, bias).run(x), expected, rtol=1e-5, atol=atol, strict=True)


def test_an_infinity_stays_in_its_own_row(vulkan):
    x = np.array([[1, 2, 3], [np.inf, 0, 0], [0, 0, np.inf]], np.float32)
    np.testing.assert_array_equal(PackedLinear(np.ones((3, 1))).run(x), [[6], [np.inf], [np.inf]])


@settings(max_examples=60)
@given(layers(), st.sampled_from(["int8", "uint8"]), st.integers(0, 127), st.integers(0, 127))
def test_the_quantized_run_is_exact_where_the_scales_are_powers_of_two(vulkan, shapes, dtype, zero, out_zero):
    x, weight = values(shapes[0], dtype), values(shapes[1], "int8")
    bias = None if shapes[2] is None else np.round(normal(*shapes[2]) * 64) / np.float32(4)
    scales = 2.0 ** -(np.arange(weight.shape[-1]) % 3)
    real = ((x.astype(int) - zero) @ (weight.astype(int) + 3)) * scales / 4 + (0 if bias is None else bias)
    expected = np.clip(np.rint(real / 16) + out_zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    layer = PackedLinear(weight, bias, weight_scale=scales, weight_zero_point=-3)
    actual = layer.run_quantized(x, 16, out_zero, input_scale=0.25, input_zero_point=zero)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_halves_round_to_even_before_an_odd_zero_point_is_added(vulkan):
    x = np.array([[-3], [-1], [1], [3], [5]], np.int8)
    actual = PackedLinear(np.ones((1, 1), np.int8)).run_quantized(x, 2.0, 1, input_scale=1.0)
    assert actual.ravel().tolist() == [-1, 1, 1, 3, 3]


def test_integer_sums_are_exact_past_what_float32_holds_and_never_wrap(vulkan):
    weight = np.repeat(np.array([127, -127, 1], np.int8), [4001, 4001, 1])[:, None]
    x = np.full(len(weight), 255, np.uint8)
    assert PackedLinear(weight).run_quantized(x, 1.0, 0, input_scale=1.0) == 255

    deep = PackedLinear(np.full((70_000, 1), 127, np.int8))
    assert deep.run_quantized(np.full(70_000, 255, np.uint8), 70_000 * 255, 0, input_scale=1.0) == 127


@settings(max_examples=40)
@given(sizes, st.integers(1, 70), sizes, st.booleans(), st.booleans())
def test_the_quantized_run_is_within_a_step_of_pytorchs(vulkan, rows, depth, width, has_bias, per_channel):
    import torch

    real_weight = torch.from_numpy(normal(width, depth))
    # Seven bits of input: without VNNI, PyTorch's own kernel saturates on eight.
    x = torch.quantize_per_tensor(
        torch.from_numpy(normal(rows, depth, seed=1)).clamp(-3, 3), 0.05, 64, torch.quint8
    )
    bias = torch.from_numpy(normal(width, seed=2)) if has_bias else None

    def quantized(weight, axis):
        if not per_channel:
            return torch.quantize_per_tensor(weight, 0.03, 0, torch.qint8)
        scales, zeros = torch.linspace(0.02, 0.04, width), torch.zeros(width, dtype=torch.int64)
        return torch.quantize_per_channel(weight, scales, zeros, axis, torch.qint8)

    expected = torch.ao.nn.quantized.functional.linear(x, quantized(real_weight, 0), bias, 0.07, 120)
    actual = PackedLinear(quantized(real_weight.T.contiguous(), 1), bias).run_quantized(x, 0.07, 120)
    assert actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - expected.int_repr().numpy()).max() <= 1


def test_tensors_of_types_that_numpy_lacks_are_taken(vulkan):
    import torch

    weight = torch.from_numpy(normal(5, 3)).bfloat16()
    x = torch.quantize_per_tensor(torch.from_numpy(normal(2, 5)), 0.05, 64, torch.quint8)
    np.testing.assert_allclose(PackedLinear(weight).run(x), x.dequantize() @ weight.float(), atol=1e-5)


def test_a_context_keeps_its_own_copy_and_pickles_after_a_run(vulkan):
    weight, x = normal(4, 4), normal(2, 4)
    layer, expected = PackedLinear(weight), x @ weight
    weight[:] = 0
    layer.unpack()[0][:] = 0
    layer.run(x)[:] = 0
    np.testing.assert_allclose(pickle.loads(pickle.dumps(layer)).run(x), expected, atol=1e-5)


W, W8, X8 = normal(4, 3), values((4, 3), "int8"), values((2, 4), "int8")


@pytest.mark.parametrize(
    ("misuse", "says"),
    [
        (lambda: PackedLinear(normal(4)), r"weight has shape \[4\]"),
        (lambda: PackedLinear(normal(0, 4)), r"weight has shape \[0, 4\]"),
        (lambda: PackedLinear(W8.astype(np.int32)), "weight is int32"),
        (lambda: PackedLinear(W, normal(4)), r"bias of shape \[4\]"),
        (lambda: PackedLinear(normal(2, 4, 3), normal(3, 1, 3)), r"bias of shape \[3, 1, 3\]"),
        (lambda: PackedLinear(W8, np.zeros(3, np.int32)), "bias is int32"),
        (lambda: PackedLinear(W, weight_scale=0.5), "has no scale"),
        (lambda: PackedLinear(W8, weight_scale=[1, 2]), "2 scales"),
        (lambda: PackedLinear(W).run(normal(2, 5)), r"input of shape \[2, 5\]"),
        (lambda: PackedLinear(W, normal(5, 3)).run(normal(2, 4)), "bias of 5 rows"),
        (lambda: PackedLinear(normal(2, 4, 3)).run(normal(3, 1, 4)), r"input of shape \[3, 1, 4\]"),
        (lambda: PackedLinear(W8).run_quantized(X8, 1.0, 0), "with no scale"),
        (lambda: PackedLinear(W8).run_quantized(normal(2, 4), 1.0, 0, input_scale=1.0), "input is float32"),
        (lambda: PackedLinear(W8).run_quantized(X8, 0.0, 0, input_scale=1.0), "scale of the output"),
        (lambda: PackedLinear(W8).run_quantized(X8, 1.0, 128, input_scale=1.0), "from -128 to 127"),
    ],
)
def test_misuse_is_a_clear_error(vulkan, misuse, says):
    with pytest.raises(FleetError, match=says):
        misuse()
