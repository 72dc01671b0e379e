"""Saying where a graph that misses its tolerance first parts from the reference."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.convert.graph.edit import add_constant, name_of
from pipeline.convert.graph.names import LAYOUT_MARK, FreshNames, layer_name
from pipeline.convert.validate.measure import summarize
from pipeline.core.batches import Arrays, Batch
from pipeline.core.errors import ModelError
from pipeline.core.precisions import EXACT
from pipeline.core.tolerance import Limits
from pipeline.runtime.graph.storage import load_graph, save_graph
from pipeline.runtime.judging.verdict import judge_outputs
from pipeline.runtime.runners.emulation import faithful_session
from pipeline.zoo.schema import DEFAULT_TOLERANCES

_FLOAT_LIMITS = replace(Limits(**DEFAULT_TOLERANCES[EXACT.name]), min_decisive_agreement=0)
_LAYERS_NAMED = 3
_INPUT_VALUES_FOR_EACH_SKIPPED = 1 << 14  # the larger the batch, the fewer of a tensor's values are compared


@dataclass(frozen=True)
class Graphs:
    exported: Path
    rewritten: Path
    lowered: Path
    # Redoes the passes on a model in place, and stops after each with its name.
    replay: Callable[[ir.Model], Iterator[str]]


class Diagnosis:
    """Everything is compared on one batch: the first that misses the tolerance, or else the worst."""

    def __init__(self, graphs: Graphs, limits: Limits, scratch: Path, threads: int = 1) -> None:
        self._graphs = graphs
        self._limits = replace(limits, min_top1_agreement=None)
        self._scratch = scratch
        self._threads = threads
        self._only_the_signal_is_lost = False

    def explain(self, pairs: Iterable[tuple[Batch, Batch]], remedy: str) -> str:
        """`pairs` are batches of inputs with their reference outputs. `remedy` is for a loss of precision."""
        graphs = self._graphs
        inputs, reference = self._worst(pairs)
        if self._diverges(graphs.exported, inputs, reference):
            return (
                "It first diverges at the export stage: the exporter's own graph differs from the model. "
                "Look for Python code that depends on a tensor's values or size, or on chance."
            )
        model = load_graph(graphs.exported)
        for name in graphs.replay(model):
            save_graph(model, self._scratch / "replayed")
            if self._diverges(self._scratch / "replayed", inputs, reference):
                layers = self._layers(graphs.exported, self._scratch / "replayed", inputs)
                return f"It first diverges at the {name} pass{layers}. Add {name} to the model's skip_passes."
        if self._diverges(graphs.rewritten, inputs, reference):
            layers = self._layers(graphs.exported, graphs.rewritten, inputs)
            return f"It first diverges at the rewrite stage{layers}."
        layers = self._layers(graphs.rewritten, graphs.lowered, inputs)
        return f"It first diverges at the lower stage{layers}. {remedy}"

    def _worst(self, pairs: Iterable[tuple[Batch, Batch]]) -> tuple[Arrays, Batch]:
        session = faithful_session(self._graphs.lowered, self._scratch, self._threads)
        worst: tuple[float, Arrays, Batch] | None = None
        for batch, reference in pairs:
            outputs = summarize([(session(batch.arrays), reference)]).outputs
            if judge_outputs(outputs, self._limits):
                by_norms = replace(self._limits, max_signal_error=None)
                self._only_the_signal_is_lost = not judge_outputs(outputs, by_norms)
                return batch.arrays, reference
            error = max(figures.relative_error or 0 for figures in outputs.values())
            if worst is None or error > worst[0]:
                worst = (error, batch.arrays, reference)
        assert worst is not None
        return worst[1:]

    def _diverges(self, graph: Path, inputs: Arrays, reference: Batch) -> bool:
        try:
            outputs = faithful_session(graph, self._scratch, self._threads)(inputs)
        except ModelError:
            return True
        figures = summarize([(outputs, reference)]).outputs
        return bool(judge_outputs(figures, _FLOAT_LIMITS) or judge_outputs(figures, self._limits))

    def _layers(self, good: Path, bad: Path, inputs: Arrays) -> str:
        """Where the error grows most, from a node's inputs to its output, in the order the layers run."""
        try:
            expected, actual = self._tensors(good, inputs), self._tensors(bad, inputs)
        except ModelError:
            return ""
        errors: dict[ir.Value, float] = {}
        growth: dict[str, float] = {}
        for node in load_graph(good).graph:
            before = max((errors.get(value, 0) for value in node.inputs if value is not None), default=0)
            for value in node.outputs:
                name = name_of(value)
                known = name in actual and name in expected
                errors[value] = self._error(actual[name], expected[name]) if known else before
                if errors[value] > before:
                    path = layer_name(node)
                    growth[path] = max(growth.get(path, 0), errors[value] - before)
        worst = sorted(growth.values(), reverse=True)[:_LAYERS_NAMED]
        named = [
            f"{path} ({'NaN, infinity or another shape' if math.isinf(error) else f'error +{error:.2g}'})"
            for path, error in growth.items()
            if error in worst and (error >= worst[0] / 10)
        ]
        return f", in {', '.join(named[:_LAYERS_NAMED])}" if named else ""

    def _tensors(self, graph: Path, inputs: Arrays) -> Arrays:
        """Evenly spaced values of each float tensor that has the name it was calibrated under."""
        model = load_graph(graph)
        fresh = FreshNames(model)
        step = sum(array.size for array in inputs.values()) // _INPUT_VALUES_FOR_EACH_SKIPPED | 1
        flat, *bounds = (
            add_constant(model.graph, "probe", np.array([n], np.int64)) for n in (-1, 0, 2**62, 0, step)
        )
        names: dict[str, str] = {}
        for node in list(model.graph):
            for value in node.outputs:
                is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
                if is_float and LAYOUT_MARK not in name_of(value) and node.op_type != "QuantizeLinear":
                    cast = ir.node("Cast", [value], {"to": ir.DataType.FLOAT.value})
                    reshape = ir.node("Reshape", [cast.outputs[0], flat])
                    probe = ir.val(fresh(f"probe {len(names)}"), ir.DataType.FLOAT)
                    cast.outputs[0].dtype = reshape.outputs[0].dtype = ir.DataType.FLOAT
                    for added in (cast, reshape):
                        added.outputs[0].name = fresh(f"{probe.name} {added.op_type}")
                    taken = ir.node("Slice", [reshape.outputs[0], *bounds], outputs=[probe])
                    model.graph.insert_after(node, [cast, reshape, taken])
                    model.graph.outputs.append(probe)
                    names[name_of(probe)] = name_of(value)
        save_graph(model, self._scratch / "probed")
        outputs = faithful_session(self._scratch / "probed", self._scratch, self._threads)(inputs)
        return {name: outputs[probe] for probe, name in names.items()}

    def _error(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Relative to the tensor's size, or to its spread where an offset may be what drowns the signal."""
        if actual.shape != expected.shape:
            return math.inf
        ordinary = np.isfinite(expected) & (expected > -1e9)  # masks are clamped on purpose
        actual, expected = actual[ordinary].astype(np.float64), expected[ordinary].astype(np.float64)
        if not np.isfinite(actual).all():
            return math.inf
        size = np.linalg.norm(expected)
        if self._only_the_signal_is_lost and size:
            size = np.linalg.norm(expected - expected.mean()) or size
        return float(np.linalg.norm(actual - expected) / (size or 1))
