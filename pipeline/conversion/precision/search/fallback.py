"""Leaving the fewest multiply-accumulates in a wider type, given the error that each layer causes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from pipeline.conversion.precision.search.goal import Deviation

Key = TypeVar("Key")

MOST_ROUNDS = 4
# Another round costs a pass over the samples, so it has to promise this share of the work.
_WORTHWHILE_GAIN = 0.02
_MOST_SPLITS = 16
_NOTABLE_ERROR = 0.005  # of that of all layers


@dataclass(frozen=True)
class Sparing(Generic[Key]):
    floats: frozenset[Key]
    slack: float  # the factor by which the error may still grow; under 1 is a miss


def cheapest_cover(errors: Mapping[Key, float], costs: Mapping[Key, float], amount: float) -> frozenset[Key]:
    """Layers whose errors add up to `amount`, at little cost.

    They are taken by error for cost. At each step one dearer layer may finish the job for less, and in the
    end whatever has become unnecessary is put back.
    """
    order = sorted(errors, key=lambda key: -errors[key] / costs[key])
    covers, covered = [order], 0.0
    for position, key in enumerate(order):
        if covered >= amount:
            covers.append(order[:position])
            break
        if finishers := [other for other in order[position:] if covered + errors[other] >= amount]:
            covers.append([*order[:position], min(finishers, key=costs.__getitem__)])
        covered += errors[key]

    def pruned(cover: list[Key]) -> list[Key]:
        left, kept = sum(errors[key] for key in cover), []
        for key in sorted(cover, key=lambda key: -costs[key]):
            if left - errors[key] >= amount:
                left -= errors[key]
            else:
                kept.append(key)
        return kept

    return frozenset(min(map(pruned, covers), key=lambda cover: sum(costs[key] for key in cover)))


def most_within(errors: Mapping[Key, float], costs: Mapping[Key, float], budget: float) -> frozenset[Key]:
    """The layers that take away the most error for their cost, as far as the budget goes, and never all."""
    chosen: list[Key] = []
    for key in sorted(errors, key=lambda key: -errors[key] / costs[key]):
        is_notable = errors[key] > _NOTABLE_ERROR * sum(errors.values())
        if is_notable and len(chosen) + 1 < len(errors) and sum(costs[k] for k in (*chosen, key)) <= budget:
            chosen.append(key)
    return frozenset(chosen)


def fall_back(
    errors: Mapping[Key, float],
    costs: Mapping[Key, float],
    slack: float,
    measure: Callable[[frozenset[Key]], float],
) -> list[Sparing[Key]]:
    """Sets of float layers and their measured slack. `slack` is that of none, and the last resort is all.

    Squared errors roughly add up, which predicts the set to try next. Each measurement corrects that.
    """
    total, work = sum(errors.values()), sum(costs.values())
    attempts = [Sparing(frozenset[Key](), slack)]

    def left(attempt: Sparing[Key]) -> float:
        return total - sum(errors[key] for key in errors if key in attempt.floats)

    def cost(floats: frozenset[Key]) -> float:
        return sum(costs[key] for key in costs if key in floats)

    for round_number in range(2 * MOST_ROUNDS):
        passed = [attempt for attempt in attempts if attempt.slack >= 1]
        if passed and round_number >= MOST_ROUNDS:
            break
        ceiling = min(left(attempt) for attempt in attempts if attempt.slack < 1)
        allowed = left(attempts[-1]) * attempts[-1].slack ** 2 * 0.95
        if passed:
            allowed = min(allowed, (ceiling + max(map(left, passed))) / 2)
        else:
            allowed = min(allowed, ceiling * 0.9 ** (2**round_number))  # ever bolder, should the sum mislead
        floats = cheapest_cover(errors, costs, total - allowed)
        is_new = all(floats != attempt.floats for attempt in attempts)
        if not is_new or any(cost(a.floats) - cost(floats) < _WORTHWHILE_GAIN * work for a in passed):
            break
        attempts.append(Sparing(floats, measure(floats)))
    return attempts


def fewest_to_spare(
    errors: Mapping[Key, float],
    costs: Mapping[Key, float],
    outcome: Deviation,
    run: Callable[[frozenset[Key]], Deviation],
    budget: float,
) -> frozenset[Key]:
    """The cheapest set that was seen to be safe. `outcome` is that of sparing none, and `run` tries a set."""
    barely = [] if outcome.missed() else [frozenset[Key]()]

    def measure(floats: frozenset[Key]) -> float:
        tried = run(floats)
        barely.extend([] if tried.missed() else [floats])
        print(f"sparing {len(floats)} of {len(errors)}: {tried}, slack {tried.slack:.3g}")
        return tried.slack

    def cost(floats: frozenset[Key]) -> float:
        return sum(sorted(costs[key] for key in floats))

    attempts = fall_back(errors, costs, outcome.slack, measure)
    best = min([a.floats for a in attempts if a.slack >= 1] or [frozenset(errors)], key=cost)
    if cost(best) > budget or len(best) == len(errors):
        if outcome.room < outcome.margin and (most := most_within(errors, costs, budget)):
            measure(most)  # `max_drop` may have drawn every attempt past the budget
        # Rather than give up for the margin's sake, let the validation set judge a narrower one.
        allowed = [floats for floats in barely if cost(floats) <= budget and len(floats) < len(errors)]
        best = max(allowed, key=cost, default=best)
    return best


def isolate(
    costs: Mapping[Key, float], alone: Callable[[Sequence[Key]], float], slack: float
) -> dict[tuple[Key, ...], float]:
    """The error of runs of neighbours, where each measurement is dear. Only runs that matter are halved."""
    errors = {tuple(costs): alone(list(costs))}
    for _ in range(_MOST_SPLITS):
        notable = sum(errors.values()) * min(slack, 1) ** 2 / 20
        runs = [run for run, error in errors.items() if len(run) > 1 and error > notable]
        if not runs:
            break
        run = max(runs, key=lambda run: errors[run] * sum(costs[key] for key in run))
        del errors[run]
        errors |= {half: alone(half) for half in (run[: len(run) // 2], run[len(run) // 2 :])}
    return errors
