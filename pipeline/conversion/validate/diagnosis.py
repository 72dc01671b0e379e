"""Saying where a graph that misses its tolerance first parts from the reference."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.edit import add_ints, insert_before
from pipeline.conversion.graph.names import LAYOUT_MARK, FreshNames, layer_name, name_nodes
from pipeline.conversion.graph.queries import name_of
from pipeline.conversion.validate.diagnose_stage import AT_EXPORT
from pipeline.conversion.validate.measure import summarize
from pipeline.core.batches import Arrays, Batch
from pipeline.core.errors import ModelError
from pipeline.core.precisions import EXACT
from pipeline.core.tolerance import Limits
from pipeline.runtime.graph.storage import load_graph, save_graph
from pipeline.runtime.judging.figures import Figures
from pipeline.runtime.judging.verdict import judge_outputs
from pipeline.runtime.runners.emulation import faithful_session
from pipeline.zoo.schema import DEFAULT_TOLERANCES

_FLOAT_LIMITS = replace(Limits(**DEFAULT_TOLERANCES[EXACT.name]), min_decisive_agreement=0)
_LAYERS_NAMED = 3
_INPUT_VALUES_FOR_EACH_SKIPPED = 1 << 14  # the larger the batch, the fewer of a tensor's values are compared


def _misses(outputs: dict[str, Figures], limits: Limits) -> bool:
    """One batch may rightly have no detections."""
    telling = {
        name: f for name, f in outputs.items() if f.detections != 0 or f.matched_share not in (None, 1)
    }
    return bool(telling and judge_outputs(telling, limits))


@dataclass
class Diagnosis:
    """Everything is compared on one batch: the first that misses the tolerance, or else the worst."""

    exported: Path
    rewritten: Path
    lowered: Path
    replay: Callable[[ir.Model], Iterator[str]]  # redoes the passes in place, and stops after each
    limits: Limits
    scratch: Path
    threads: int
    _only_the_signal_is_lost: bool = False

    def explain(self, pairs: Iterable[tuple[Batch, Batch]], remedy: str) -> str:
        """`pairs` are batches of inputs with their reference outputs. `remedy` is for a loss of precision."""
        inputs, reference = self._worst(pairs)
        if self._diverges(self.exported, inputs, reference):
            return AT_EXPORT
        model = load_graph(self.exported)
        for name in self.replay(model):
            save_graph(model, self.scratch / "replayed")
            if self._diverges(self.scratch / "replayed", inputs, reference):
                layers = self._layers(self.exported, self.scratch / "replayed", inputs)
                return f"It first diverges at the {name} pass{layers}. Add {name} to the model's skip_passes."
        if self._diverges(self.rewritten, inputs, reference):
            layers = self._layers(self.exported, self.rewritten, inputs)
            return f"It first diverges at the rewrite stage{layers}."
        layers = self._layers(self.rewritten, self.lowered, inputs)
        return f"It first diverges at the lower stage{layers}. {remedy}"

    def _worst(self, pairs: Iterable[tuple[Batch, Batch]]) -> tuple[Arrays, Batch]:
        session = faithful_session(self.lowered, self.scratch, self.threads)
        worst: tuple[float, Arrays, Batch] | None = None
        for batch, reference in pairs:
            outputs = summarize([(session(batch.arrays), reference)]).outputs
            if _misses(outputs, self.limits):
                by_norms = replace(self.limits, max_signal_error=None)
                self._only_the_signal_is_lost = not _misses(outputs, by_norms)
                return batch.arrays, reference
            error = max(figures.relative_error or 0 for figures in outputs.values())
            if worst is None or error > worst[0]:
                worst = (error, batch.arrays, reference)
        assert worst is not None
        return worst[1:]

    def _diverges(self, graph: Path, inputs: Arrays, reference: Batch) -> bool:
        try:
            outputs = faithful_session(graph, self.scratch, self.threads)(inputs)
        except ModelError:
            return True
        figures = summarize([(outputs, reference)]).outputs
        return _misses(figures, _FLOAT_LIMITS) or _misses(figures, self.limits)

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
        fresh, wide = FreshNames(model), ir.DataType.FLOAT
        step = sum(array.size for array in inputs.values()) // _INPUT_VALUES_FOR_EACH_SKIPPED | 1
        flat, *bounds = (add_ints(model.graph, number) for number in (-1, 0, 2**62, 0, step))
        names: dict[str, str] = {}
        for node in list(model.graph):
            for value in node.outputs:
                is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
                if is_float and LAYOUT_MARK not in name_of(value) and node.op_type != "QuantizeLinear":
                    probe = insert_before(
                        node, "Cast", [value], fresh.like(value, "wide"), wide, to=wide.value
                    )
                    probe = insert_before(node, "Reshape", [probe, flat], fresh.like(value, "flat"))
                    probe = insert_before(node, "Slice", [probe, *bounds], fresh.like(value, "probe"))
                    model.graph.outputs.append(probe)
                    names[name_of(probe)] = name_of(value)
        model.graph.sort()
        name_nodes(model)
        save_graph(model, self.scratch / "probed")
        outputs = faithful_session(self.scratch / "probed", self.scratch, self.threads)(inputs)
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
