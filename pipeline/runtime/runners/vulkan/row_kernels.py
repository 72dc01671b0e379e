"""Kernels that give each workgroup one row: softmax, normalization and reductions."""

import math
from functools import cache

from pipeline.runtime.runners.vulkan.device import Dispatch, Tensor, VulkanDevice

_LANES = 32
_PASSES = 3  # over the row, at most


def _fold(name: str, start: str, combine: str, term: str) -> str:
    """Gives every lane `name`: `term` of each element `v`, combined as `a` and `b` are."""
    return f"""
    var {name} = {start};
    for (var i = place.lane; i < s.length; i += {_LANES}u) {{
        let v = x[first + i * s.step];
        let a = {name}; let b = {term}; {name} = {combine};
    }}
    partial[place.lane] = {name};
    workgroupBarrier();
    {name} = {start};
    for (var i = 0u; i < {_LANES}u; i++) {{ let a = {name}; let b = partial[i]; {name} = {combine}; }}
    workgroupBarrier();"""


def _sum(name: str, term: str) -> str:
    return _fold(name, "0.0", "a + b", term)


def _map(formula: str) -> str:
    return f"""
    for (var i = place.lane; i < s.length; i += {_LANES}u) {{
        let v = x[first + i * s.step];
        y[first + i * s.step] = {formula};
    }}"""


def _reduce(formula: str) -> str:
    return f"if place.lane == 0u {{ y[row] = {formula}; }}"


_PEAK = _fold("peak", "x[first]", "max(a, b)", "v")
_MEAN = _sum("total", "v") + "let mean = total / f32(s.length);"

ROW_KERNELS = {
    "Softmax": _PEAK + _sum("total", "exp(v - peak)") + _map("exp(v - peak) / total"),
    "LogSoftmax": _PEAK + _sum("total", "exp(v - peak)") + _map("v - peak - log(total)"),
    # The variance is taken around the mean: the mean of squares loses it when values are far from zero.
    "Normalize": _MEAN
    + _sum("squares", "(v - mean) * (v - mean)")
    + _map("(v - mean) / sqrt(squares / f32(s.length) + s.epsilon)"),
    "ReduceL2": _sum("squares", "v * v") + _reduce("sqrt(squares)"),
    "ReduceMax": _PEAK + _reduce("peak"),
    "ReduceMean": _MEAN + _reduce("mean"),
    "ReduceSum": _sum("total", "v") + _reduce("total"),
}


def prepare_rows(
    device: VulkanDevice, name: str, x: Tensor, y: Tensor, axes: slice, epsilon: float = 0.0
) -> Dispatch:
    """A row is the elements that differ only on `axes`."""
    length, step = math.prod(x.shape[axes]), math.prod(x.shape[axes.stop :])
    rows = math.prod(x.shape[: axes.start]) * step
    turns = _PASSES * (length // _LANES + _LANES)
    return device.prepare(
        _shader(name), rows, [rows, length, step, float(epsilon)], [x.buffer, y.buffer], turns
    )


@cache
def _shader(name: str) -> str:
    return f"""
struct Settings {{ rows: u32, length: u32, step: u32, epsilon: f32 }}
@group(0) @binding(0) var<uniform> s: Settings;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
var<workgroup> partial: array<f32, {_LANES}>;

@compute @workgroup_size({_LANES})
fn main(place: Place) {{
    let row = group_index(place);
    if row >= s.rows {{ return; }}
    let first = row / s.step * s.length * s.step + row % s.step;
    {ROW_KERNELS[name]}
}}"""
