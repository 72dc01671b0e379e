"""Kernels that give each invocation one element: formulas with broadcasting, and concatenation."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from pipeline.runtime.runners.vulkan.device import Dispatch, Tensor, VulkanDevice

_LANES = 64

# Of up to three tensors a, b and c, and two numbers p and q. Truth values are 0 and 1.
FORMULAS = {
    "Abs": "abs(a)",
    "Add": "a + b",
    "Celu": "select(a, p * (exp(a / p) - 1.0), a < 0.0)",
    "Clip": "select(select(a, b, a < b), c, a > c || b > c)",
    "DequantizeLinear": "(a - c) * b",
    "Div": "a / b",
    "Elu": "select(a, p * (exp(a) - 1.0), a < 0.0)",
    "Erf": "erf(a)",
    "Exp": "exp(a)",
    "Expand": "a",
    "Gelu": "0.5 * a * (1.0 + erf(a * 0.70710678))",
    "GeluTanh": "0.5 * a * (1.0 + bounded_tanh(0.79788456 * (a + 0.044715 * a * a * a)))",
    "Greater": "f32(a > b)",
    "GreaterOrEqual": "f32(a >= b)",
    "HardSigmoid": "saturate(p * a + q)",
    "HardSwish": "a * saturate(a / 6.0 + 0.5)",
    "LeakyRelu": "select(a, p * a, a < 0.0)",
    "Less": "f32(a < b)",
    "LessOrEqual": "f32(a <= b)",
    "Log": "log(a)",
    "Max": "max(a, b)",
    "Min": "min(a, b)",
    "Mish": "a * bounded_tanh(softplus(a))",
    "Mul": "a * b",
    "MulAdd": "a * b + c",
    "Neg": "-a",
    "PRelu": "select(a, a * b, a < 0.0)",
    "Pow": "power(a, b)",
    "QuantizeLinear": "clamp(round(a / b) + c, p, q)",  # WGSL rounds half to even
    "Reciprocal": "1.0 / a",
    "Relu": "select(a, 0.0, a < 0.0)",  # unlike max, it passes a NaN on
    "Selu": "q * select(a, p * (exp(a) - 1.0), a < 0.0)",
    "Sigmoid": "sigmoid(a)",
    "Softplus": "softplus(a)",
    "Softsign": "a / (1.0 + abs(a))",
    "Sqrt": "sqrt(a)",
    "Sub": "a - b",
    "Swish": "a * sigmoid(p * a)",
    "Tanh": "bounded_tanh(a)",
    "Where": "select(c, b, a != 0.0)",
}

# A driver may assume that nothing overflows, so none of these does on the way to a finite result.
_FUNCTIONS = """
fn bounded_tanh(x: f32) -> f32 { return select(tanh(x), sign(x), abs(x) > 10.0); }
fn softplus(x: f32) -> f32 { return select(x, 0.0, x < 0.0) + log(1.0 + exp(-abs(x))); }
fn sigmoid(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}
// Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
fn erf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let tail = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    let sum = t * (0.254829592 + t * (-0.284496736 + t * tail));
    return sign(x) * (1.0 - sum * exp(-x * x));
}
// WGSL's pow is defined only for a base above zero.
fn power(x: f32, n: f32) -> f32 {
    if n == 0.0 { return 1.0; }
    if n == 2.0 { return x * x; }
    if x == 0.0 { return select(1.0 / x, 0.0, n > 0.0); }
    if n != round(n) { return select(pow(x, n), sqrt(x), x < 0.0); }
    return select(1.0, -1.0, x < 0.0 && fract(n / 2.0) != 0.0) * pow(abs(x), n);
}
"""

_COPY_INTO = f"""
struct Settings {{ count: u32, run: u32, stride: u32, offset: u32 }}
@group(0) @binding(0) var<uniform> s: Settings;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size({_LANES})
fn main(place: Place) {{
    let i = group_index(place) * {_LANES}u + place.lane;
    if i < s.count {{ y[i / s.run * s.stride + s.offset + i % s.run] = x[i]; }}
}}"""


def prepare_formula(
    device: VulkanDevice, name: str, inputs: Sequence[Tensor], y: Tensor, numbers: Sequence[float] = ()
) -> Dispatch:
    # Each axis's size, then its stride in each input; innermost first.
    strides = (np.broadcast_to(np.empty(x.shape, np.uint8), y.shape).strides for x in inputs)
    axes = list(zip(y.shape, *strides, strict=True))[::-1] or [(1, 0)]
    p, q = (*map(float, numbers), 0.0, 0.0)[:2]
    settings = [y.size, p, q, 0, *(word for axis in axes for word in (*axis, 0, 0)[:4])]
    shader = _formula_shader(name, len(inputs), len(axes))
    return device.prepare(shader, math.ceil(y.size / _LANES), settings, [t.buffer for t in (y, *inputs)])


def prepare_concat(device: VulkanDevice, inputs: Sequence[Tensor], y: Tensor, axis: int) -> list[Dispatch]:
    dispatches, offset = [], 0
    for x in inputs:
        run = math.prod(x.shape[axis:])
        settings = [x.size, run, math.prod(y.shape[axis:]), offset]
        dispatches.append(
            device.prepare(_COPY_INTO, math.ceil(x.size / _LANES), settings, [x.buffer, y.buffer])
        )
        offset += run
    return dispatches


@cache
def _formula_shader(name: str, arity: int, rank: int) -> str:
    operands = list(enumerate("abc"[:arity]))
    bindings = "\n".join(
        f"@group(0) @binding({index + 2}) var<storage, read> all_{operand}: array<f32>;"
        for index, operand in operands
    )
    loads = " ".join(f"let {operand} = all_{operand}[at[{index}]];" for index, operand in operands)
    return f"""{_FUNCTIONS}
struct Settings {{ count: u32, p: f32, q: f32, axes: array<vec4u, {rank}> }}
@group(0) @binding(0) var<uniform> s: Settings;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
{bindings}

@compute @workgroup_size({_LANES})
fn main(place: Place) {{
    let i = group_index(place) * {_LANES}u + place.lane;
    if i >= s.count {{ return; }}
    var rest = i;
    var at = vec3u();
    for (var axis = 0u; axis < {rank}u; axis++) {{
        at += rest % s.axes[axis].x * s.axes[axis].yzw;
        rest /= s.axes[axis].x;
    }}
    {loads}
    let p = s.p;
    let q = s.q;
    y[i] = {FORMULAS[name]};
}}"""
