"""Trying the very graph that a backend gets, and leaving more of it wide until it keeps the tolerance.

The search for a scheme only simulates its layers. A written graph also rounds what lies between them, in a
way of each backend's own, and it has to hold at the corners of the profiles too.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.convert.precision.calibrate.statistics import Ranges
from pipeline.convert.precision.lowering import AS_ASKED, Form
from pipeline.convert.precision.quantize.scheme import Scheme
from pipeline.convert.precision.search.fallback import fewest_to_spare, isolate
from pipeline.convert.precision.search.goal import Deviation, Goal
from pipeline.convert.precision.search.rehearsal import Rehearsal
from pipeline.convert.validate.measure import Run

Info = dict[str, Any]
Part = frozenset[str]  # the names of what can only be spared together

# Less than the scheme was chosen with, or the noise of writing it would undo every close call.
_LEAST_MARGIN = 1.05
_EARLY_SAMPLES, _EARLY_MARGIN = 16, 3
# Beside 8-bit layers, fp16 is not worth a search until it adds this much to the squared error.
_NOTABLE_GROWTH = 1.2
_NODE_COST = 1e-4  # of a node without weights, as a share of the work
_EXTRA_ROUNDING = (
    "Some convolutions have int8 weights and run in float, no faster than in fp32: "
    "ONNX Runtime's integer kernel rounds their outputs, which would miss the tolerance."
)


class Settling:
    """`write` saves the graph in a form, and `load` opens the one that was saved last."""

    def __init__(
        self,
        write: Callable[[Form], Info],
        load: Callable[[], Run],
        rehearsal: Rehearsal,
        goal: Goal,
        ranges: Ranges,
    ) -> None:
        self._save, self._load = write, load
        self._rehearsal = rehearsal
        self._goal = replace(goal, least_margin=_LEAST_MARGIN)
        self._work = ranges.multiply_accumulates
        self._few = rehearsal.few(ranges, least=2)
        self._written: tuple[Form, Info] | None = None

    def settle(self, precision: str, scheme: Scheme | None) -> Info:
        """Leaves the best graph saved, and returns its info. That has `rejection` if no form will do."""
        form, outcome = AS_ASKED, self._first_try()
        if outcome and self._write(form)["rounds_extra"]:
            unrounded = self._try(replace(form, extra_rounding=False))
            if unrounded.is_safe(unrounded.margin) or _NOTABLE_GROWTH * unrounded.error < outcome.error:
                form, outcome = replace(form, extra_rounding=False), unrounded
        rejection = None
        if outcome and self._goal.tolerance.search and not outcome.is_safe(outcome.margin):
            form, rejection = self._fall_back(form, outcome, precision, scheme)
        info = self._write(form)
        info["warnings"] += [] if form.extra_rounding else [_EXTRA_ROUNDING]
        return info | ({"rejection": rejection} if rejection else {})

    def _first_try(self) -> Deviation | None:
        """None if the graph is fine as it is."""
        self._write(AS_ASKED)
        run, whole = self._load(), self._rehearsal
        early = whole.first(_EARLY_SAMPLES, (batch.name for batch in whole.inputs))
        known = {id(batch): run(batch.arrays) for batch in early.inputs}
        outcome = self._outcome(list(known.values()), early)
        if outcome.is_safe(max(_EARLY_MARGIN, outcome.margin)):
            return None
        outcome = self._outcome([known.get(id(batch)) or run(batch.arrays) for batch in whole.inputs], whole)
        print(f"as written: {outcome}")
        return None if outcome.is_safe(outcome.margin) else outcome

    def _fall_back(
        self, form: Form, outcome: Deviation, precision: str, scheme: Scheme | None
    ) -> tuple[Form, str | None]:
        is_narrowed = bool(self._write(form)["narrowed"])
        tried = self._rehearsal.first(self._few, outcome.corners_at_risk())
        layers = frozenset(scheme.layers if scheme else ())
        wide, least_share = replace(form, narrows=False), self._goal.tolerance.min_quantized_share
        if self._try(replace(wide, floats=layers), tried).missed():
            return form, None  # precision is not the cause, and the diagnosis will name what is
        unnarrowed = self._try(wide) if is_narrowed else outcome

        if scheme and not unnarrowed.is_safe(unnarrowed.margin):
            could_be = sum(self._work[name] for name in scheme.errors)
            budget = sum(self._work[name] for name in layers) - least_share * could_be
            parts = {frozenset([name]): self._work[name] for name in scheme.layers}
            floats = self._spared(parts, lambda names: replace(wide, floats=names), unnarrowed, tried, budget)
            form = replace(form, floats=floats)
            if floats == layers or sum(self._work[name] for name in floats) > budget:
                return form, self._rejection(precision, unnarrowed)
            if floats and is_narrowed:
                wide = replace(wide, floats=floats)
                unnarrowed, outcome = self._try(wide), self._try(form)
        is_harmless = not outcome.missed() and outcome.error < _NOTABLE_GROWTH * unnarrowed.error
        if not is_narrowed or outcome.is_safe(outcome.margin) or is_harmless:
            return form, None

        whole = sum(self._work.values()) or 1
        parts = {
            frozenset(names): sum(self._work.get(layer, 0) for layer in its_layers) + _NODE_COST * whole
            for names, its_layers in self._write(form)["narrowed"]
        }
        # The 8-bit layers' own error is no fault of the nodes around them.
        tried = tried.against(self._try(wide, tried).outputs) if scheme else tried
        budget = sum(parts.values()) * (1 if scheme else 1 - least_share)
        nodes = self._spared(parts, lambda names: replace(form, wide=names), outcome, tried, budget)
        spared = [cost for part, cost in parts.items() if part <= nodes]
        is_refused = not scheme and (len(spared) == len(parts) or sum(spared) > budget)
        return replace(form, wide=nodes), self._rejection(precision, outcome) if is_refused else None

    def _spared(
        self,
        costs: Mapping[Part, float],
        sparing: Callable[[Part], Form],
        outcome: Deviation,
        tried: Rehearsal,
        budget: float,
    ) -> Part:
        """The names to spare. `outcome` is that of sparing none, and `tried` serves to find the culprits."""
        every_name = frozenset().union(*costs)

        def alone(group: Sequence[Part]) -> float:
            return self._try(sparing(every_name.difference(*group)), tried).error

        def names(groups: frozenset[tuple[Part, ...]]) -> Part:
            return frozenset(name for group in groups for part in group for name in part)

        errors = isolate(costs, alone, outcome.slack)
        group_costs = {group: sum(costs[part] for part in group) for group in errors}
        return names(
            fewest_to_spare(
                errors, group_costs, outcome, lambda some: self._try(sparing(names(some))), budget
            )
        )

    def _rejection(self, precision: str, outcome: Deviation) -> str:
        missed = outcome.missed() or ["the tolerance is met with too little to spare"]
        return (
            f"As this backend runs it in {precision}, on the samples tried, {missed[0]}. "
            f"The tolerance holds only with too little of the work left in {precision}: "
            f"min_quantized_share is {self._goal.tolerance.min_quantized_share:g}. "
            "layers.arrow names the layers. "
            "Allow more error or a smaller share, or use a wider precision."
        )

    def _try(self, form: Form, rehearsal: Rehearsal | None = None) -> Deviation:
        rehearsal = rehearsal or self._rehearsal
        self._write(form)
        run = self._load()
        return self._outcome([run(batch.arrays) for batch in rehearsal.inputs], rehearsal)

    def _outcome(self, outputs: Sequence[dict], rehearsal: Rehearsal) -> Deviation:
        return Deviation(outputs, rehearsal.expected, self._goal, self._rehearsal.yardsticks)

    def _write(self, form: Form) -> Info:
        if self._written is None or self._written[0] != form:
            gc.collect(1)  # a graph has cycles, and the last trial's still maps its files
            self._written = form, self._save(form)
        return self._written[1]
