"""Running a variant on the validation set and at each corner of its profiles."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from pipeline.core.batches import BATCH_FOLDERS, Arrays, Batch, Run, read_batches, write_batches
from pipeline.core.errors import ModelError
from pipeline.runtime.judging.comparison import Comparison, real_samples
from pipeline.runtime.judging.figures import Figures, Metrics

Pair = tuple[Arrays, Batch]  # a batch's outputs, and its reference
# A user's metric: called with a batch's outputs and reference outputs, and averaged over the samples.
Metric = Callable[[Arrays, Arrays], float]


def measure(
    run: Run,
    inputs: Path,
    reference: Path,
    logits: Collection[str] = (),
    metric: Metric | None = None,
    answers: Path | None = None,
) -> Metrics:
    """On the validation set, whose outputs are written to `answers` if that is given, and at each corner."""
    samples, cases = (_outputs(run, inputs, reference, part) for part in BATCH_FOLDERS)
    if answers:
        samples = list(samples)
        write_batches(answers, (replace(batch, arrays=outputs) for outputs, batch in samples))
    return summarize(samples, logits, metric, cases)


def summarize(
    pairs: Iterable[Pair],
    logits: Collection[str] = (),
    metric: Metric | None = None,
    cases: Iterable[Pair] = (),
) -> Metrics:
    """The metrics of one set of samples, and of each corner case by the scales that those samples show."""
    comparison = Comparison(logits)
    samples, metric_sum = 0, 0.0
    for actual, expected in pairs:
        comparison.add(actual, expected)
        samples += expected.count
        if metric and not comparison.has_problem:
            metric_sum += _score(metric, actual, expected) * expected.count
    outputs = comparison.result()
    for name in logits:
        outputs.setdefault(name, Figures(problem="is listed as logits, and is missing"))
    is_scored = metric and samples and not any(figures.problem for figures in outputs.values())
    shapes = {}
    for actual, expected in cases:
        case = Comparison(logits, comparison.yardsticks(), outputs)
        case.add(actual, expected)
        shapes[expected.name] = case.result()
    score = metric_sum / samples if is_scored and math.isfinite(metric_sum) else None
    return Metrics(samples=samples, outputs=outputs, metric=score, shapes=shapes)


def _outputs(run: Run, inputs: Path, reference: Path, part: str) -> Iterable[Pair]:
    for batch, expected in zip_longest(read_batches(inputs / part), read_batches(reference / part)):
        if not batch or not expected or _identity(batch) != _identity(expected):
            raise ModelError(
                "The cached reference outputs belong to other samples", "Run again with --force."
            )
        try:
            actual = run(batch.arrays)
        except ModelError as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in batch.arrays.items())
            where = f"At the {batch.name} shape" if part == "shapes" else "On the validation set"
            raise ModelError(f"{where} ({shapes}): {error.cause}", error.remedy) from error
        yield actual, expected


def _identity(batch: Batch) -> tuple[str, int, int]:
    return batch.name, batch.count, batch.size


def _score(metric: Metric, actual: Arrays, expected: Batch) -> float:
    outputs = {name: real_samples(array, expected) for name, array in actual.items()}
    reference = {name: real_samples(array, expected) for name, array in expected.arrays.items()}
    try:
        return float(metric(outputs, reference))
    except Exception as error:
        raise ModelError(
            f"The tolerance's metric failed: {type(error).__name__}: {error}",
            "It is called with two dicts of arrays, the outputs and the reference, and must return a number.",
        ) from error
