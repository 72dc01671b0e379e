"""Graphs on the device against ONNX's reference implementation. With `-m gpu` they run on a real adapter."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.conversion.engine.vulkan.compiling import convert
from pipeline.core.errors import ModelError
from pipeline.runtime.runners.vulkan.program import Program
from pipeline.runtime.runners.vulkan.runner import VulkanRunner
from tests.support.backend_graphs import dense, dense_reference, graph, normal


@pytest.fixture
def load(device, tmp_path):
    def load(model):
        onnx.save(model, tmp_path / "model.onnx")
        convert(tmp_path / "model.onnx", {}).save(tmp_path / "model.safetensors")
        return VulkanRunner(Program.load(tmp_path / "model.safetensors"), device)

    return load


@pytest.fixture
def check(load):
    """Runs the nodes, which make `y` from `x`, at two batch sizes."""

    def check(nodes, x, output="float", atol=1e-5, opset=20, **constants):
        dims = ", ".join(["batch", *map(str, x.shape[1:])])
        model = graph(f"g (float[{dims}] x) => ({output}[] y) {{ {nodes} }}", opset, **constants)
        runner = load(model)
        for batch in (x, x[:1]):
            with np.errstate(all="ignore"):
                (expected,) = ReferenceEvaluator(model).run(None, {"x": batch})
            np.testing.assert_allclose(runner({"x": batch})["y"], expected, rtol=1e-4, atol=atol, strict=True)

    return check


def single(value):
    return np.asarray(value, np.float32)


SPREAD = single([[-80, -20, -3.5, -1, -0.25, 0, 1e-3], [0.5, 1, 2, 3.5, 6.5, 20, 80]])


@pytest.mark.parametrize(
    "op",
    [
        *("Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Softplus", "Softsign", "Mish", "HardSwish"),
        *("Gelu", 'Gelu<approximate="tanh">', "LeakyRelu", "LeakyRelu<alpha=0.3>", "Elu<alpha=0.5>", "Selu"),
        *("Celu<alpha=2.0>", "HardSigmoid", "HardSigmoid<alpha=0.1, beta=0.4>", "Identity", "Dropout"),
        "Swish<alpha=1.5>",
    ],
)
def test_activations(check, op):
    check(f"y = {op}(x)", SPREAD, opset=24)


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Reciprocal"])
def test_functions_of_positive_numbers(check, op):
    check(f"y = {op}(x)", np.abs(SPREAD) + single(0.01))


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Min", "Max"])
def test_arithmetic_in_both_orders(check, op):
    check(f"t = {op}(x, c) y = {op}(c, t)", normal(3, 5), c=normal(5))


@pytest.mark.parametrize("shape", [(), (1,), (4, 1), (3, 1, 5), (1, 3, 4, 5), (2, 1, 1, 4, 1)])
def test_broadcasting(check, shape):
    check("y = Sub(x, c)", normal(2, 3, 4, 5), c=normal(*shape, seed=1))


@pytest.mark.parametrize("exponent", [0, 2, 3, 4, -1, 0.5])
def test_powers_of_zero_and_of_negative_numbers(check, exponent):
    x = {-1: SPREAD + single(0.1), 0.5: np.abs(SPREAD)}.get(exponent, SPREAD)
    check("y = Pow(x, n)", x, n=single(exponent))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Clip(x, low, high)",
        'y = Clip(x, "", high)',
        "y = Clip(x, high, low)",
        "y = PRelu(x, slopes)",
        "y = Sum(x, x, slopes)",
        "big = Greater(x, high) soft = Softplus(x) y = Where(big, x, soft)",
        "a = Less(x, low) b = LessOrEqual(x, low) c = GreaterOrEqual(x, low) all = Concat<axis=1>(a, b, c)"
        " y = Cast<to=1>(all)",
    ],
)
def test_formulas_of_several_tensors(check, nodes):
    check(nodes, SPREAD, low=single(-1), high=single(6), slopes=normal(7))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [-1, 1, 0])
def test_softmax_of_large_numbers_on_any_axis(check, op, axis):
    check(f"y = {op}<axis={axis}>(x)", 1000 + 5 * normal(2, 3, 70))


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"])
@pytest.mark.parametrize(("axes", "keepdims"), [([-1], 1), ([1], 0), ([2, 1], 0)])
def test_reductions(check, op, axes, keepdims):
    check(f"y = {op}<keepdims={keepdims}>(x, axes)", normal(2, 3, 37) - 5, axes=np.array(axes))


@pytest.mark.parametrize("axis", [-1, 1])
def test_layer_norm_far_from_zero(check, axis):
    x = 100 + normal(3, 2, 45)
    gain, offset = normal(*x.shape[axis:]), normal(*x.shape[axis:], seed=1)
    check(f"y = LayerNormalization<axis={axis}, epsilon=0.01>(x, g, b)", x, atol=2e-4, g=gain, b=offset)
    check(f"y = LayerNormalization<axis={axis}>(x, g)", x, atol=2e-4, g=gain)


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5)])
def test_batch_norm(check, shape):
    g, b, m, v = normal(4, 4)
    check("y = BatchNormalization<epsilon=0.1>(x, g, b, m, v)", normal(*shape), g=g, b=b, m=m, v=v * v)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat(check, axis):
    check(f"n = Neg(x) y = Concat<axis={axis}>(x, n, x)", normal(2, 3, 5))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Flatten(x)",
        "y = Flatten<axis=2>(x)",
        "u = Unsqueeze(x, one) y = Squeeze(u, one)",
        "rows = Shape<end=1>(x) to = Concat<axis=0>(rows, tail) y = Reshape(x, to)",
        "m = ReduceMean(x, one) like = Shape(x) y = Expand(m, like)",
    ],
)
def test_reshapes_with_a_dynamic_batch(check, nodes):
    check(nodes, normal(5, 3, 4), one=np.array([1]), tail=np.array([2, 6]))


@pytest.mark.parametrize(
    ("nodes", "x", "w"),
    [
        ("y = Gemm(x, w)", (9, 7), (7, 5)),
        ("y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", (9, 7), (5, 7)),
        ("y = Gemm<beta=0.5>(x, w, x)", (9, 7), (7, 7)),
        ("y = MatMul(x, w)", (2, 9, 1), (1, 1)),
        ("y = MatMul(x, w)", (33, 301), (301, 515)),
        ("y = MatMul(x, w)", (2, 3, 5, 7), (3, 7, 9)),
        ("y = MatMul(x, w)", (5, 7), (3, 7, 9)),
        ("y = MatMul(x, w)", (5, 2, 7), (7,)),
        ("t = Transpose(w) h = MatMul(x, t) again = MatMul(h, t) y = Add(x, again)", (9, 7), (7, 7)),
    ],
)
def test_linear_layers(check, nodes, x, w):
    check(nodes, normal(*x), atol=1e-4, w=normal(*w, seed=1), b=normal(5))


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 101)])
def test_quantizing_rounds_half_to_even_and_saturates(check, dtype, zero):
    x = single([[-1e6, -1.25, -0.75, -0.25], [0.25, 0.75, 1.25, 1e6]])
    check("y = QuantizeLinear(x, s, z)", x, output=dtype, atol=0, s=single(0.5), z=np.array(zero, dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("layer", "axis"),
    [
        ("y = Gemm<transB=1>(rounded, real, b)", 0),
        ("y = Gemm<alpha=2.0>(rounded, real, b)", 1),
        ("t = Transpose(real) y = MatMul(rounded, t)", 0),
        ("y = MatMul(rounded, real)", 0),  # scales along the sum
        ("y = MatMul(x, real)", 1),  # only the weights are quantized
    ],
)
def test_quantized_layers(check, dtype, layer, axis):
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    nodes = f"""
        q = QuantizeLinear(x, step, zero) rounded = DequantizeLinear(q, step, zero)
        real = DequantizeLinear<axis={axis}>(w, steps, zeros) {layer}"""
    check(
        nodes,
        normal(6, 9),
        step=single(1 / 32),
        zero=np.array(100, dtype),
        w=generator.integers(limits.min, limits.max, (9, 9), dtype, endpoint=True),
        steps=single(generator.uniform(0.005, 0.01, 9)),
        zeros=generator.integers(0, 100, 9, dtype),
        b=normal(9),
    )


def test_calls_share_no_memory_and_buffers_are_reused_safely(load):
    model = graph(
        """g (float[batch, 6] x, float[batch, 6] z) => (float[batch, 6] y, float[batch, 2, 3] early) {
            a = Neg(x) early = Reshape(a, shape) b = Relu(z) c = Abs(b) d = Neg(c) e = Add(d, b) y = Add(e, x)
        }""",
        shape=np.array([-1, 2, 3]),
    )
    runner = load(model)
    feeds = [
        {"x": normal(rows, 6, seed=seed), "z": normal(rows, 6, seed=9)} for seed, rows in enumerate((4, 4, 1))
    ]
    for feed, outputs in [(feed, runner(feed)) for feed in feeds]:
        np.testing.assert_allclose(outputs["y"], feed["x"], atol=1e-6)
        np.testing.assert_array_equal(outputs["early"], -feed["x"].reshape(-1, 2, 3))
    with pytest.raises(ModelError, match=r"'z' is float32 of shape \[1, 6\]"):
        runner({"x": feeds[0]["x"], "z": feeds[2]["z"]})


def test_only_inputs_and_outputs_cross_to_the_device(load, device, monkeypatch):
    runner, x, crossed = load(dense()), normal(5, 32), []
    write, read = device.write, device.read
    monkeypatch.setattr(device, "write", lambda to, array: crossed.append(array.shape) or write(to, array))
    monkeypatch.setattr(device, "read", lambda tensor: crossed.append(tensor.shape) or read(tensor))
    runner({"x": x})
    runner({"x": x[:2]})
    assert crossed == [(5, 32), (5, 16), (2, 32), (2, 16)]


def test_workgroups_past_the_limit_of_one_axis_go_on_a_second(load, check, device, monkeypatch):
    monkeypatch.setitem(device.limits, "max-compute-workgroups-per-dimension", 7)
    check("h = MatMul(x, w) r = Relu(h) y = Softmax(r)", normal(41, 3), w=normal(3, 11))
    x = normal(150, 32)
    np.testing.assert_allclose(load(dense())({"x": x})["y"], dense_reference(x), atol=1e-4)
    with pytest.raises(ModelError, match=r"In fc/Gemm: .* max-compute-workgroups-per-dimension"):
        load(dense())({"x": normal(400, 32)})


def test_a_buffer_past_the_limit_is_named(load, device, monkeypatch):
    monkeypatch.setitem(device.limits, "max-storage-buffer-binding-size", 2048)
    with pytest.raises(ModelError, match=r"\[17, 32\] takes 2,176 bytes.*binding-size is 2,048"):
        load(dense())({"x": normal(17, 32)})
    monkeypatch.setitem(device.limits, "max-buffer-size", 2047)
    with pytest.raises(ModelError, match=r"weight of shape \[32, 16\].*max-buffer-size"):
        load(dense())


def test_the_longest_sums_are_whole_or_refused(load, device):
    def total(nodes, length):
        model = graph(f"g (float[1, {length}] x) => (float[] y) {{ {nodes} }}", w=np.ones((length, 1), "f"))
        return load(model)({"x": np.ones((1, length), np.float32)})["y"].sum()

    assert total("y = MatMul(x, w)", 130_000) == 130_000
    assert total("y = Softmax(x)", 690_000) == pytest.approx(1, abs=1e-3)
    if device.is_software:
        with pytest.raises(ModelError, match="turns of a loop"):
            total("y = MatMul(x, w)", 140_000)
