"""Choosing made-up golden cases on which a wrong artifact would show."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.conversion.data.batches.spool import digest_of_arrays
from pipeline.core.batches import Arrays, Batch, Run
from pipeline.core.errors import ModelError
from pipeline.runtime.golden_cases import GoldenCase
from pipeline.runtime.judging.comparison import by_sample
from pipeline.runtime.judging.figures import finite
from pipeline.runtime.judging.matching import detectors
from pipeline.runtime.judging.replay import FEWEST_SAMPLES, MOST_UNMATCHED, figures_on
from pipeline.runtime.preprocess.layout import Layout

MakeInputs = Callable[[Mapping[str, int], int], Arrays]  # from the dims' sizes and a seed

_SEED = 2000  # apart from the seeds of the inputs that validation makes up
# Shares of how much an output varies on real data. Below the first, another way is tried; below the second,
# the model is saturated and the output shows nothing.
_DULL, _SATURATED = 0.1, 1e-3
_UNKNOWN_VARIATION = 1e-3  # where there is one real sample
_MOST_ERROR = 0.45  # a replay allows up to twice the signal error on record, and a constant answer has 1
_AMPLE_SAMPLES, _AMPLE_BYTES = 32, 1 << 20


@dataclass(frozen=True)
class _Attempt:
    cases: list[GoldenCase]
    answers: list[Arrays]  # the variant's
    errors: dict[str, float]  # of the outputs that vary
    faults: tuple[int, int, int]  # saturated outputs, corners with no finite answer, and dull outputs

    @property
    def rank(self) -> tuple[float, ...]:
        return *self.faults, max([_MOST_ERROR, *self.errors.values()])


def made_up_cases(
    ways: Iterable[MakeInputs],
    layout: Layout,
    exact: Run,
    variant: Run,
    real_outputs: Iterable[Batch],
    chosen: Sequence[GoldenCase] = (),
) -> list[GoldenCase]:
    """The cases of the first good way, or else of the best. Empty if none gives a finite answer.

    `chosen` are the best for fp32 alone. They stand, and `exact` is not run, unless the variant spoils them.
    """
    usual, best, least = _variation(itertools.islice(real_outputs, FEWEST_SAMPLES)), None, (0, 0, 0)
    if chosen:  # one of the ways gives these very cases again
        exact, variant = _remembering(exact, chosen), _remembering(variant)
    drawn: Iterator[tuple[Sequence[GoldenCase], int]] = (_drawn(make, layout, exact) for make in ways)
    if chosen:
        least, drawn = _attempt(chosen, 0, None, usual).faults, itertools.chain([(chosen, 0)], drawn)
    for cases, failed in drawn:
        attempt = _attempt(cases, failed, None if variant is exact else variant, usual)
        if attempt.cases and (best is None or attempt.rank < best.rank):
            best = attempt
        if best and best.rank <= (*least, _MOST_ERROR):
            break
    if best is None:
        return []
    # A limit wide enough for a larger error would pass anything, so there the variant's graph is the truth.
    far_off = [name for name, error in best.errors.items() if error > _MOST_ERROR]
    for detector in detectors(best.cases[0].expected):  # whose outputs must keep one order
        if set(detector.names) & set(far_off):
            far_off += detector.names
    errors = {name: min(error, _MOST_ERROR) for name, error in best.errors.items()}
    return [
        replace(case, outputs=case.outputs | {name: answer[name] for name in far_off}, signal_errors=errors)
        for case, answer in zip(best.cases, best.answers, strict=True)
    ]


def _remembering(run: Run, known: Iterable[GoldenCase] = ()) -> Run:
    def key(inputs: Arrays) -> bytes:
        return digest_of_arrays(inputs[name] for name in sorted(inputs))

    answers = {key(case.inputs): case.outputs for case in known}

    def answer(inputs: Arrays) -> Arrays:
        if (digest := key(inputs)) not in answers:
            answers[digest] = run(inputs)
        return answers[digest]

    return answer


def _drawn(make: MakeInputs, layout: Layout, exact: Run) -> tuple[list[GoldenCase], int]:
    """The cases to which fp32 has a finite answer, and the number of corners to which it has none."""
    cases: list[GoldenCase] = []
    failed = 0
    for seed, (name, sizes) in enumerate(_shapes(layout, cases), _SEED):
        case = GoldenCase(name, make(sizes, seed), {}, layout.batch_size(sizes))
        try:
            if case.is_too_large or (case := replace(case, outputs=exact(case.inputs))).is_too_large:
                continue
            cases.append(_measured(case, case.outputs))
        except ModelError:
            failed += not name.startswith("extra")
    return cases, failed


def _measured(case: GoldenCase, answer: Arrays) -> GoldenCase:
    measured = figures_on([case], [answer])
    is_empty = not any(figures.values or figures.detections is not None for figures in measured.values())
    if is_empty or any(figures.problem for figures in measured.values()):
        raise ModelError(f"{case.name} has no finite answer")
    return replace(case, measured=measured)


def _attempt(
    drawn: Sequence[GoldenCase], failed: int, variant: Run | None, usual: Mapping[str, float]
) -> _Attempt:
    cases, answers = [], []
    for case in drawn:
        try:
            answer = variant(case.inputs) if variant else case.outputs
            cases.append(_measured(case, answer) if variant else case)
            answers.append(answer)
        except ModelError:
            failed += not case.name.startswith("extra")
    varied = _variation(case.expected for case in cases)
    own = _variation(
        replace(case.expected, arrays=answer) for case, answer in zip(cases, answers, strict=True)
    )
    dull, saturated = (
        {name for name in own if min(own[name], varied[name]) < share * usual.get(name, _UNKNOWN_VARIATION)}
        for share in (_DULL, _SATURATED)
    )
    errors = {
        name: np.inf if (error := finite(figures.signal_error)) is None else error
        for name, figures in figures_on(cases, answers).items()
        if figures.values and name not in saturated
    }
    for name, figures in (output for case in cases for output in case.measured.items()):
        if figures.matched_share is not None and figures.matched_share < 1 - MOST_UNMATCHED:
            errors[name] = np.inf
    return _Attempt(cases, answers, errors, (len(saturated), failed, len(dull)))


def _shapes(layout: Layout, made: Sequence[GoldenCase]) -> Iterator[tuple[str, Mapping[str, int]]]:
    """The corners, and then more cases until those made have enough samples to show how an output varies."""
    signature = layout.signature
    yield from signature.cases()
    for number in range(1, FEWEST_SAMPLES):
        is_small = sum(case.size for case in made) < _AMPLE_BYTES
        missing = (_AMPLE_SAMPLES if is_small else FEWEST_SAMPLES) - sum(case.batch_size for case in made)
        if missing <= 0:
            return
        sizes, allowed = signature.sizes("opt"), layout.batch_range(signature.profiles[0])
        if isinstance(layout.batch_dim, str):
            sizes[layout.batch_dim] = min(max(missing, allowed.min), allowed.max)
        yield f"extra{number}", sizes


def _variation(outputs: Iterable[Batch]) -> dict[str, float]:
    """How far each output's samples are from the last of their shape, as a root mean square."""
    last: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
    squares: dict[str, list[float]] = {}
    for batch in outputs:
        for name, array in batch.arrays.items():
            for sample in by_sample(array, batch) if array.size else ():
                values = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
                if (before := last.get((name, sample.shape))) is not None:
                    squares.setdefault(name, []).append(np.mean((values - before) ** 2))
                last[name, sample.shape] = values
    return {name: float(np.sqrt(np.mean(each))) for name, each in squares.items()}
