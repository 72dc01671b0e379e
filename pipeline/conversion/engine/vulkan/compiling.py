"""From an ONNX graph to a program, or to a list of everything in it that has no kernel."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from pipeline.conversion.engine.request import BuildRequest
from pipeline.conversion.engine.vulkan.graph_facts import GraphFacts, UnsupportedError, is_standard
from pipeline.conversion.engine.vulkan.kernel_choice import NEEDS_FLOAT, OPERATORS, Translation
from pipeline.core.backends import Traits
from pipeline.core.errors import ModelError
from pipeline.core.variants import BuiltFor
from pipeline.core.wording import some_of
from pipeline.runtime.runners.vulkan.program import Program, Step
from pipeline.runtime.runners.vulkan.tiling import PackedWeights

_EXACT_IN_FLOAT32 = ("float32", "int8", "uint8", "bool")
_UNSUPPORTED = "unsupported: "  # before the name of an operator
_MAX_LAYERS_LISTED = 4


def build_program(traits: Traits, probed: BuiltFor, request: BuildRequest) -> BuiltFor:
    """It needs no adapter, and the program runs on any."""
    convert(request.graph, request.module_paths()).save(request.out / traits.artifact)
    return {"format": probed["format"]}


def convert(graph: Path, module_paths: Mapping[str, str]) -> Program:
    source = GraphFacts(graph)
    weights: dict[str, PackedWeights] = {}
    steps = _steps(source, module_paths, weights)
    if missing := _unsupported(source, steps):
        raise ModelError(
            f"The vulkan backend cannot run {'; '.join(missing)}",
            "It converts only networks of dense layers. Give this model another target.",
        )

    read = [name for step in steps for name in step.inputs] + [port.name for port in source.outputs]
    constants = {name: source.constants[name].astype(np.float32) for name in read if name in source.constants}
    used = [step.options["weights"] for step in steps if step.op == "Linear"]
    return Program(source.inputs, source.outputs, steps, constants, {name: weights[name] for name in used})


def unsupported_parts(graph: Path, module_paths: Mapping[str, str]) -> list[str]:
    """What `convert` would refuse: each operator, with its modules."""
    source = GraphFacts(graph)
    return _unsupported(source, _steps(source, module_paths, {}))


def _steps(
    source: GraphFacts, module_paths: Mapping[str, str], weights: dict[str, PackedWeights]
) -> list[Step]:
    steps = []
    for node in source.nodes:
        layer = module_paths.get(node.name) or node.name or node.output[0]
        steps += _translate(source, node, layer, weights)
    return _needed(_reading_quantized_inputs(steps, source), [port.name for port in source.outputs])


def _translate(
    source: GraphFacts, node: onnx.NodeProto, layer: str, weights: dict[str, PackedWeights]
) -> list[Step]:
    """What has no kernel becomes a step too: it is an error only if an output turns out to need it."""

    def unsupported(outputs: list[str], reason: object) -> list[Step]:
        what = node.op_type if is_standard(node) else f"{node.domain}::{node.op_type}"
        op = _UNSUPPORTED + (f"{what} with {reason}" if str(reason) else what)
        return [Step(op, list(node.input), output, layer) for output in outputs if output]

    try:
        if not is_standard(node) or node.op_type not in OPERATORS:
            raise UnsupportedError
        dtype = source.dtype(node.input[0])
        if dtype not in (("float32",) if node.op_type in NEEDS_FLOAT else _EXACT_IN_FLOAT32):
            raise UnsupportedError(dtype)
        translation = Translation(source, node, layer, weights)
        result = OPERATORS[node.op_type](translation)
    except UnsupportedError as reason:
        return unsupported(list(node.output), reason)
    steps = translation.steps or [Step("View", [result], result, layer)]
    steps[-1] = replace(steps[-1], output=node.output[0])
    return steps + unsupported(node.output[1:], "more than one output")


def _reading_quantized_inputs(steps: list[Step], source: GraphFacts) -> list[Step]:
    """A layer behind a DequantizeLinear takes the integers themselves, so that its sums are exact."""
    producers = {step.output: step for step in steps}

    def rewired(step: Step) -> Step:
        before = producers.get(step.inputs[0]) if step.op == "Linear" else None
        if before is None or before.op != "DequantizeLinear":
            return step
        scale, zero_point = (source.constants[name] for name in before.inputs[1:])
        if scale.size > 1:
            return step
        options = step.options | {"encoding": (scale.item(), int(zero_point.item()))}
        return replace(step, inputs=before.inputs[:1], options=options)

    return list(map(rewired, steps))


def _needed(steps: list[Step], outputs: list[str]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if step.output in wanted:
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _unsupported(source: GraphFacts, steps: list[Step]) -> list[str]:
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for step in steps:
        if step.op.startswith(_UNSUPPORTED):
            layers[step.op.removeprefix(_UNSUPPORTED)][step.layer] = None
    for port in (*source.inputs, *source.outputs):
        if port.dtype not in _EXACT_IN_FLOAT32:
            layers[f"an input or output of {port.dtype}"][port.name] = None
    return [f"{what} ({some_of(list(names), _MAX_LAYERS_LISTED)})" for what, names in layers.items()]
