"""Giving more bits to the matrices that cause the most error for their size, until the tolerance holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.conversion.precision.blocks.bench import Bench
from pipeline.conversion.precision.blocks.fitting import Fit
from pipeline.conversion.precision.blocks.matrices import Matrix
from pipeline.conversion.precision.blocks.trials import Judge, Outcome
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.quantize.placement import work
from pipeline.conversion.precision.search.fallback import fall_back
from pipeline.core.batches import Arrays

Group = tuple[Matrix, ...]  # these read one input. They keep one type, so that a runtime can join them.
Groups = frozenset[Group]


@dataclass(frozen=True)
class Trial:
    calls: Sequence[Arrays]
    judge: Judge


class Raising:
    def __init__(self, bench: Bench, fits: Mapping[Matrix, Fit], ranges: Ranges, least_share: float) -> None:
        self._bench, self._fits = bench, fits
        by_input: dict[object, list[Matrix]] = {}
        for matrix in fits:
            by_input.setdefault(matrix.layers[0].input if matrix.layers else matrix, []).append(matrix)
        groups = list(map(tuple, by_input.values()))
        self._sizes = {group: float(sum(matrix.weights.size for matrix in group)) for group in groups}
        self._work = {group: sum(work(matrix.layers, ranges) for matrix in group) for group in groups}
        self._most_work = (1 - least_share) * sum(self._work.values()) * (1 + 1e-9)

    def search(self, whole: Trial, few: Trial) -> tuple[list[Matrix], list[str]]:
        """The matrices to raise, and what is still missed if no allowed choice will do."""
        outcomes: dict[Groups, Outcome] = {}

        def measure(raised: Groups) -> float:
            swap = partial(self._rounded, {matrix for group in raised for matrix in group})
            outcome = outcomes[raised] = whole.judge(self._bench.run(whole.calls, swap))
            print(f"raising {len(raised)} of {len(self._sizes)}: {outcome}, slack {outcome.slack:.3g}")
            return outcome.slack

        if (slack := measure(frozenset())) >= 1:
            return [], []
        errors = self._errors(few)
        fall_back(errors, self._sizes, slack, measure)
        if not any(self._is_allowed(raised) and each.slack >= 1 for raised, each in outcomes.items()):
            measure(self._most_allowed(errors))
        allowed = {raised: each for raised, each in outcomes.items() if self._is_allowed(raised)}
        if safe := [raised for raised, each in allowed.items() if each.slack >= 1]:
            best = min(safe, key=lambda raised: sum(self._sizes[group] for group in raised))
        else:  # rather than give up for the margin's sake, let validation judge
            best = min(allowed, key=lambda raised: (bool(allowed[raised].missed()), allowed[raised].error))
        return [matrix for group in best for matrix in group], allowed[best].missed()

    def _is_allowed(self, raised: Groups) -> bool:
        return len(raised) < len(self._work) and sum(self._work[g] for g in raised) <= self._most_work

    def _most_allowed(self, errors: Mapping[Group, float]) -> Groups:
        raised: Groups = frozenset()
        for group in sorted(errors, key=lambda group: -errors[group] / (self._work[group] or 1e-9)):
            if self._is_allowed(raised | {group}):
                raised |= {group}
        return raised

    def _errors(self, few: Trial) -> dict[Group, float]:
        """What raising each group would take away, measured with all the others in float."""
        errors: dict[Group, float] = {}
        states = list(few.calls)
        for start, section in enumerate(self._bench.sections):
            for group in self._sizes:
                if group not in errors and section.reads(group):
                    outputs = self._bench.run(states, partial(self._noisy, group), start)
                    errors[group] = few.judge(outputs).error
            section.advance(states)
        return errors

    def _rounded(self, raised: set[Matrix], matrix: Matrix) -> np.ndarray | None:
        rounded = self._fits[matrix].wide() if matrix in raised else self._fits[matrix].narrow()
        return rounded.values() if rounded else None

    def _noisy(self, group: Group, matrix: Matrix) -> np.ndarray | None:
        """Both its forms also make up for the layers before it, which are exact here."""
        if matrix not in group:
            return None
        fit = self._fits[matrix]
        values = fit.narrow().values()
        if wide := fit.wide():
            values -= wide.values()
            values += matrix.weights
        return values
