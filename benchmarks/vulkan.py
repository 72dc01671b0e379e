"""The Vulkan backend's linear kernel against a plain shader on the same adapter, and ONNX Runtime's CPU.

Every figure is the best of several interleaved calls, from an input in host memory to an output there.
Exits 1 if the tiled kernel is less than twice as fast as the plain one.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable

import numpy as np
import onnx
import onnx.parser

from pipeline.runtime.runners.onnxruntime import Session
from pipeline.runtime.runners.vulkan.device import VulkanDevice, default_device
from pipeline.runtime.runners.vulkan.packed import PackedLinear

TARGET_SPEED_UP = 2.0
LANES = 64

# Neighbouring threads read neighbouring weights, and a workgroup shares its row of the input.
PLAIN_SHADER = f"""
struct Sizes {{ rows: u32, depth: u32, width: u32, groups_in_row: u32 }}
@group(0) @binding(0) var<uniform> s: Sizes;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

@compute @workgroup_size({LANES})
fn main(place: Place) {{
    let row = group_index(place) / s.groups_in_row;
    let column = group_index(place) % s.groups_in_row * {LANES}u + place.lane;
    if row >= s.rows || column >= s.width {{ return; }}
    var sum = bias[column];
    for (var k = 0u; k < s.depth; k++) {{ sum += x[row * s.depth + k] * weight[k * s.width + column]; }}
    y[row * s.width + column] = sum;
}}"""

Call = Callable[[], np.ndarray]


def plain_shader(device: VulkanDevice, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> Call:
    (rows, depth), width = x.shape, len(bias)
    inputs, y = [device.tensor(array) for array in (x, weight, bias)], device.empty((rows, width))
    groups_in_row = math.ceil(width / LANES)
    buffers = [tensor.buffer for tensor in (*inputs, y)]
    dispatch = device.prepare(
        PLAIN_SHADER, rows * groups_in_row, [rows, depth, width, groups_in_row], buffers
    )

    def call() -> np.ndarray:
        device.write(inputs[0].buffer, x)
        device.submit([dispatch])
        return device.read(y)

    return call


def onnx_runtime(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> Call:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float[m, k] x) => (float[m, n] y) { y = Gemm(x, w, b) }'
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (weight, bias), "wb"))
    session = Session(model.SerializeToString(), threads=os.cpu_count() or 1)
    return lambda: session({"x": x})["y"]


def best_seconds(calls: dict[str, Call], repeats: int) -> dict[str, float]:
    best = dict.fromkeys(calls, math.inf)
    for _ in range(repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=(256, 1024, 1024), metavar=("M", "K", "N"))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rows, depth, width = options.size

    # Small whole numbers, so that every kernel must give exactly the same result.
    generator = np.random.default_rng(0)
    x8, weight8, bias8 = (
        generator.integers(-8, 8, shape, np.int8) for shape in ((rows, depth), (depth, width), width)
    )
    x, weight, bias = (array.astype(np.float32) for array in (x8, weight8, bias8))
    device, layer, layer8 = default_device(), PackedLinear(weight, bias), PackedLinear(weight8, bias)
    calls: dict[str, Call] = {
        "plain shader, fp32": plain_shader(device, x, weight, bias),
        "tiled kernel, fp32": lambda: layer.run(x),
        "tiled kernel, int8": lambda: layer8.run_quantized(x8, 32.0, 0, input_scale=1.0),
        "ONNX Runtime CPU, fp32": onnx_runtime(x, weight, bias),
    }
    exact = x @ weight + bias
    for name, call in calls.items():  # this also compiles the shaders
        expected = np.rint(exact / 32).clip(-128, 127) if "int8" in name else exact
        np.testing.assert_array_equal(call(), expected, err_msg=name)

    seconds = best_seconds(calls, options.repeats)
    speed_up = {name: seconds["plain shader, fp32"] / taken for name, taken in seconds.items()}
    print(f"{rows}×{depth}×{width} on {device.name}; {os.cpu_count()} CPU cores")
    print(f"{'':24}{'ms':>10}{'G op/s':>10}{'× plain':>10}")
    for name, taken in seconds.items():
        print(
            f"{name:24}{1000 * taken:10.1f}{2e-9 * rows * depth * width / taken:10.2f}{speed_up[name]:10.1f}"
        )
    return int(speed_up["tiled kernel, fp32"] < TARGET_SPEED_UP)


if __name__ == "__main__":
    sys.exit(main())
