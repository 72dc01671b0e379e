"""From a float graph and its calibration samples to its rounded weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from pipeline.conversion.graph.queries import name_of
from pipeline.conversion.precision.blocks.bench import Bench
from pipeline.conversion.precision.blocks.fitting import fit
from pipeline.conversion.precision.blocks.matrices import Matrix, find_matrices
from pipeline.conversion.precision.blocks.raising import Raising, Trial
from pipeline.conversion.precision.blocks.scheme import WeightScheme
from pipeline.conversion.precision.blocks.trials import ByDivergence, ByLimits
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.lowered import Chosen
from pipeline.conversion.precision.quantize.placement import why_none_can_be, work
from pipeline.conversion.precision.rebatch import Rebatcher
from pipeline.conversion.precision.search.goal import Goal
from pipeline.core.batches import Batch
from pipeline.core.precisions import Numerics

_ROWS = 20_000  # of a usual layer's input. More would hardly change how it is rounded.
_VALUES_HELD = 1 << 25  # of one layer's input, over all the samples
_LEAST_SAMPLES, _MOST_SAMPLES = 8, 4096
_HELD_OUT = 1 / 6
_RANKING_WORK = 3e10  # multiply-accumulates, of the samples on which each group is tried alone
_LEAST_RANKED, _RANKING_TOKENS = 3, 96
# Of max_kl, in an encoder-decoder. Each graph is tried by itself, on what the others give in float.
_DECODER_SHARE, _ENCODER_SHARE = 0.5, 0.1


@dataclass(frozen=True)
class WeightOptions:
    numerics: Numerics
    keep_float: tuple[str, ...] = ()
    goal: Goal | None = None  # without one, nothing is raised
    is_alone: bool = True
    threads: int = 1


def round_weights(
    model: ir.Model,
    ranges: Ranges,
    batches: Iterable[Batch],
    rebatcher: Rebatcher,
    labelled: Callable[[Sequence[Batch]], Sequence[Batch]],
    options: WeightOptions,
    out: Path,
    scratch: Path,
) -> Chosen:
    """Writes a `WeightScheme` to `out`, and uses the model up."""
    name, goal = options.numerics.name, options.goal
    is_shared = False  # then only the whole task's validation can tell a miss
    if goal and goal.tolerance.max_kl is not None and not options.is_alone:
        part = goal.tolerance.max_kl * (_DECODER_SHARE if goal.logits else _ENCODER_SHARE)
        goal, is_shared = replace(goal, tolerance=replace(goal.tolerance, max_kl=part)), True
    matrices, reasons = find_matrices(model.graph, ranges, options.keep_float)
    scheme = WeightScheme(reasons=reasons)
    if not matrices:
        scheme.save(out)
        return Chosen(rejection=why_none_can_be(name, reasons.values(), "Gemm or MatMul"))

    samples = rebatcher.subset(batches, _samples_needed(matrices, ranges))
    held = max(round(len(samples) * _HELD_OUT), min(len(samples) // 2, _LEAST_SAMPLES)) if goal else 0
    bench = Bench(model, matrices, options.threads, _judged_outputs(model, goal))
    calls = [batch.arrays for batch in rebatcher.batches(samples[held:])]
    fits = fit(bench, matrices, calls, options.numerics.bits, scratch)

    raised: list[Matrix] = []
    rejection = None
    if goal:
        unseen = rebatcher.batches(samples[:held] or samples)
        are_prompts = goal.tolerance.max_kl is not None and goal.logits and all(map(_prompt_length, unseen))
        few = _few_prompts(unseen, rebatcher, matrices) if are_prompts else _few(unseen, rebatcher, ranges)
        least = goal.tolerance.min_quantized_share
        trials = (_trial(bench, some, goal, scratch) for some in (labelled(unseen), few))
        raised, missed = Raising(bench, fits, ranges, least).search(*trials)
        if missed and not is_shared:
            rejection = (
                f"In {name}, on calibration samples, {missed[0]}. To keep the tolerance, the share of the "
                f"work in {name} would have to fall below min_quantized_share, which is {least:g}. "
                "The run's layers.arrow names the layers. "
                "Allow more error or a smaller share, give more calibration data, or use a wider precision."
            )
    for matrix, each in fits.items():
        layers = [layer.name for layer in matrix.layers]
        if rounded := each.wide() if matrix in raised else each.narrow():
            scheme.add(out, layers, name_of(matrix.table) if matrix.table else None, rounded)
        if matrix in raised:
            scheme.reasons |= dict.fromkeys(matrix.names, f"in {name} it adds too much error")
        if each.error is not None:
            scheme.errors |= dict.fromkeys(layers, each.error)
    scheme.save(out)
    return Chosen("gptq", rejection)


def _samples_needed(matrices: Sequence[Matrix], ranges: Ranges) -> int:
    layers = [(layer, matrix.weights) for matrix in matrices for layer in matrix.layers]
    if not layers:
        return _MOST_SAMPLES
    rows = sum(work([layer], ranges) for layer, _ in layers) / sum(weights.size for _, weights in layers)
    values = max(work([layer], ranges) / weights.shape[1] for layer, weights in layers)
    wanted = ranges.samples * min(_ROWS / rows, _VALUES_HELD / values)
    return int(min(max(wanted, _LEAST_SAMPLES), _MOST_SAMPLES))


def _judged_outputs(model: ir.Model, goal: Goal | None) -> list[str]:
    """An empty list stands for all. Of a graph that generates, the cache is left out."""
    if goal and goal.tolerance.max_kl is None:
        return []
    return list(goal.logits if goal else ())[:1] or [name_of(model.graph.outputs[0])]


def _trial(bench: Bench, batches: Sequence[Batch], goal: Goal, scratch: Path) -> Trial:
    calls = [batch.arrays for batch in batches]
    if (limit := goal.tolerance.max_kl) is None:
        return Trial(calls, ByLimits(batches, bench.run(calls), goal))
    return Trial(calls, ByDivergence(batches, bench.run(calls), limit, bool(goal.logits), scratch))


def _few(batches: Sequence[Batch], rebatcher: Rebatcher, ranges: Ranges) -> list[Batch]:
    """Enough to rank the groups."""
    affordable = _RANKING_WORK * ranges.samples / max(sum(ranges.multiply_accumulates.values()), 1)
    wanted, few = max(int(affordable), _LEAST_RANKED), []
    for batch in batches:
        if wanted > 0:
            few.append(rebatcher.thinned(batch, wanted))
            wanted -= batch.count
    return few


def _few_prompts(batches: Sequence[Batch], rebatcher: Rebatcher, matrices: Sequence[Matrix]) -> list[Batch]:
    """The starts of several say more than all of one."""
    affordable = _RANKING_WORK / sum(matrix.weights.size for matrix in matrices)
    wanted, few = max(affordable, _LEAST_RANKED * _RANKING_TOKENS), []
    for batch in batches:
        if wanted > 0:
            length = min(_prompt_length(batch), _RANKING_TOKENS)
            some = rebatcher.thinned(batch, math.ceil(wanted / length))
            arrays = {k: v[:, :length].copy() if v.size else v for k, v in some.arrays.items()}
            few.append(replace(some, arrays=arrays))
            wanted -= some.count * length
    return rebatcher.batches(rebatcher.subset(few, _MOST_SAMPLES))


def _prompt_length(batch: Batch) -> int:
    """Zero unless its inputs are only tokens, their masks and positions, and an empty cache."""
    shapes = {array.shape for array in batch.arrays.values() if array.size}
    return shape[1] if len(shapes) == 1 and len(shape := shapes.pop()) == 2 else 0
