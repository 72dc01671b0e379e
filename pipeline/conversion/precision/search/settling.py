"""Trying the very graph that a backend gets, and leaving more of it wide until it keeps the tolerance.

The search for a scheme only simulates its layers. A written graph also rounds what lies between them, in a
way of each backend's own, and it has to hold at the corners of the profiles too.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.lowered import Lowered
from pipeline.conversion.precision.lowering import AS_ASKED, Form, Written
from pipeline.conversion.precision.quantize.scheme import Scheme
from pipeline.conversion.precision.search.fallback import fewest_to_spare, isolate
from pipeline.conversion.precision.search.goal import Deviation, Goal
from pipeline.conversion.precision.search.rehearsal import Rehearsal
from pipeline.core.batches import Arrays, Run
from pipeline.core.variants import Precision

Part = frozenset[str]  # the names of what can only be spared together

# Less than the scheme was chosen with, or the noise of writing it would undo every close call.
_LEAST_MARGIN = 1.05
_EARLY_SAMPLES, _EARLY_MARGIN = 16, 3
# Beside 8-bit layers, fp16 is not worth a search until it adds this much to the squared error.
_NOTABLE_GROWTH = 1.2
_TABLE_COST = 0.1  # a table does no work, so its size is weighed as this share of it
_NODE_COST = 1e-4  # of a node without weights, as a share of the work


@dataclass(frozen=True)
class _Tried:
    form: Form
    written: Written
    outcome: Deviation

    @property
    def is_safe(self) -> bool:
        return self.outcome.is_safe(self.outcome.margin)


class Settling:
    """`write` saves the graph in a form, and `load` opens the one that was saved last."""

    def __init__(
        self,
        write: Callable[[Form], Written],
        load: Callable[[], Run],
        rehearsal: Rehearsal,
        goal: Goal,
        ranges: Ranges,
    ) -> None:
        self._save, self._load = write, load
        self._rehearsal = rehearsal
        self._goal = replace(goal, least_margin=_LEAST_MARGIN)
        self._least_share = goal.tolerance.min_quantized_share
        self._work = ranges.multiply_accumulates
        self._few = rehearsal.few(ranges, least=2)
        self._written: tuple[Form, Written] | None = None

    def settle(self, precision: Precision, scheme: Scheme | None) -> Lowered:
        """Leaves the best graph saved. Its account has a rejection if no form will do."""
        best = self._first_try()
        if best is None:
            return self._write(AS_ASKED).lowered
        for extra in best.written.extras:
            # A thin margin is no reason to be as slow as in float: validation will judge.
            if best.is_safe or (extra.warning_without and best.outcome.is_within_chance()):
                return self._write(best.form).lowered
            plainer = self._try(Form(without=best.form.without | {extra}))
            print(f"without rounding {extra.name}: {plainer.outcome}")
            if plainer.is_safe or _NOTABLE_GROWTH * plainer.outcome.error < best.outcome.error:
                best = plainer
        form, miss = best.form, None
        if self._goal.tolerance.search and not best.is_safe:
            form, miss = self._fall_back(best, scheme)
        lowered = self._write(form).lowered
        return replace(lowered, rejection=self._rejection(precision, miss)) if miss else lowered

    def settle_beside_weights(self) -> Lowered:
        """The weights are rounded for good, so only the narrow nodes between them can still be spared."""
        form = AS_ASKED
        if self._write(form).narrowed.parts and (best := self._first_try()):
            unnarrowed = self._try(Form(narrows=False))
            is_harmful = best.outcome.error > _NOTABLE_GROWTH * unnarrowed.outcome.error
            if is_harmful and not unnarrowed.outcome.missed():
                few = self._rehearsal.first(self._few, best.outcome.corners_at_risk())
                few = few.against(self._try(unnarrowed.form, few).outcome.outputs)
                form = Form(wide=self._nodes_to_spare(best, 0, few)[0])
        return self._write(form).lowered

    def _first_try(self) -> _Tried | None:
        """None if the graph is fine as it is."""
        written = self._write(AS_ASKED)
        run, whole = self._load(), self._rehearsal
        early = whole.first(_EARLY_SAMPLES, (batch.name for batch in whole.inputs))
        known = {id(batch): run(batch.arrays) for batch in early.inputs}
        outcome = self._outcome(list(known.values()), early)
        if outcome.is_safe(max(_EARLY_MARGIN, outcome.margin)):
            return None
        outcome = self._outcome([known.get(id(batch)) or run(batch.arrays) for batch in whole.inputs], whole)
        print(f"as written: {outcome}")
        first = _Tried(AS_ASKED, written, outcome)
        return None if first.is_safe else first

    def _fall_back(self, best: _Tried, scheme: Scheme | None) -> tuple[Form, Deviation | None]:
        """Spares quantized layers first, then narrow nodes. If that takes too much, the miss comes too."""
        few = self._rehearsal.first(self._few, best.outcome.corners_at_risk())
        in_float = replace(best.form, narrows=False, floats=frozenset(scheme.parts if scheme else ()))
        if self._try(in_float, few).outcome.missed():
            return best.form, None  # precision is not the cause, and the diagnosis will name what is
        is_narrowed = bool(best.written.narrowed.parts)
        unnarrowed = self._try(replace(best.form, narrows=False)) if is_narrowed else best
        if scheme and not unnarrowed.is_safe:
            floats, is_too_much = self._layers_to_spare(unnarrowed, scheme, few)
            form = replace(best.form, floats=floats)
            if is_too_much or not is_narrowed:
                return form, unnarrowed.outcome if is_too_much else None
            if floats:
                unnarrowed, best = self._try(replace(form, narrows=False)), self._try(form)
        outcome = best.outcome
        is_harmless = not outcome.missed() and outcome.error < _NOTABLE_GROWTH * unnarrowed.outcome.error
        if not is_narrowed or best.is_safe or is_harmless:
            return best.form, None
        if scheme:  # the 8-bit layers' own error is no fault of the nodes around them
            few = few.against(self._try(unnarrowed.form, few).outcome.outputs)
        nodes, is_too_much = self._nodes_to_spare(best, 0 if scheme else self._least_share, few)
        return replace(best.form, wide=nodes), outcome if is_too_much and not scheme else None

    def _layers_to_spare(self, unnarrowed: _Tried, scheme: Scheme, few: Rehearsal) -> tuple[Part, bool]:
        """The layers to leave in float, and whether too little would then be quantized."""
        work = {name: self._work[name] for name in (*scheme.layers, *scheme.recurrent)}
        least = self._least_share * sum(self._work[name] for name in (*scheme.errors, *scheme.recurrent))
        tables = dict.fromkeys(scheme.tables, _TABLE_COST * (sum(work.values()) or 1))
        costs = {frozenset([name]): cost for name, cost in (tables | work).items()}
        form, outcome, budget = unnarrowed.form, unnarrowed.outcome, sum(costs.values()) - least
        spared, _ = self._spared(costs, lambda names: replace(form, floats=names), outcome, few, budget)
        kept = sum(cost for name, cost in work.items() if name not in spared)
        return spared, spared.issuperset(scheme.parts) or kept < least * (1 - 1e-9)

    def _nodes_to_spare(self, best: _Tried, least_share: float, few: Rehearsal) -> tuple[Part, bool]:
        """The nodes to leave in fp32, and whether too little would then be narrow."""
        whole = sum(self._work.values()) or 1
        costs = {
            frozenset(outputs): sum(self._work.get(node, 0) for node in nodes) + _NODE_COST * whole
            for outputs, nodes in best.written.narrowed.parts
        }
        budget = sum(costs.values()) * (1 - least_share)
        return self._spared(costs, lambda names: replace(best.form, wide=names), best.outcome, few, budget)

    def _spared(
        self,
        costs: Mapping[Part, float],
        sparing: Callable[[Part], Form],
        outcome: Deviation,
        few: Rehearsal,
        budget: float,
    ) -> tuple[Part, bool]:
        """The names to spare, and whether they are all, or cost more than the budget.

        `outcome` is that of sparing none, and `few` serves to find the culprits.
        """
        every_name = frozenset().union(*costs)

        def alone(group: Sequence[Part]) -> float:
            return self._try(sparing(every_name.difference(*group)), few).outcome.error

        def names(groups: frozenset[tuple[Part, ...]]) -> Part:
            return frozenset(name for group in groups for part in group for name in part)

        errors = isolate(costs, alone, outcome.slack)
        group_costs = {group: sum(costs[part] for part in group) for group in errors}
        groups = fewest_to_spare(
            errors, group_costs, outcome, lambda some: self._try(sparing(names(some))).outcome, budget
        )
        spared = names(groups)
        return spared, spared == every_name or sum(c for part, c in costs.items() if part <= spared) > budget

    def _rejection(self, precision: Precision, outcome: Deviation) -> str:
        missed = outcome.missed() or ["the tolerance is met with too little to spare"]
        return (
            f"As this backend runs it in {precision}, on the samples tried, {missed[0]}. "
            f"To keep the tolerance, the share of the work in {precision} would have to fall below "
            f"min_quantized_share, which is {self._least_share:g}. The run's layers.arrow names the layers. "
            "Allow more error or a smaller share, or use a wider precision."
        )

    def _try(self, form: Form, rehearsal: Rehearsal | None = None) -> _Tried:
        rehearsal = rehearsal or self._rehearsal
        written, run = self._write(form), self._load()
        return _Tried(form, written, self._outcome([run(b.arrays) for b in rehearsal.inputs], rehearsal))

    def _outcome(self, outputs: Sequence[Arrays], rehearsal: Rehearsal) -> Deviation:
        return Deviation(outputs, rehearsal.expected, self._goal, self._rehearsal.yardsticks)

    def _write(self, form: Form) -> Written:
        if self._written is None or self._written[0] != form:
            gc.collect(1)  # a graph has cycles, and the last trial's still maps its files
            self._written = form, self._save(form)
        return self._written[1]
