"""Returning the fewest multiply-accumulates to float, given the error that each layer causes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key")

MOST_ROUNDS = 4
# Another round costs a pass over the samples, so it has to promise this share of the work.
_WORTHWHILE_GAIN = 0.02


@dataclass(frozen=True)
class Attempt(Generic[Key]):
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


def fall_back(
    errors: Mapping[Key, float],
    costs: Mapping[Key, float],
    slack: float,
    measure: Callable[[frozenset[Key]], float],
) -> list[Attempt[Key]]:
    """Sets of float layers and their measured slack. `slack` is that of none, and the last resort is all.

    Squared errors roughly add up, which predicts the set to try next. Each measurement corrects that.
    """
    total, work = sum(errors.values()), sum(costs.values())
    attempts = [Attempt(frozenset[Key](), slack)]

    def left(attempt: Attempt[Key]) -> float:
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
        attempts.append(Attempt(floats, measure(floats)))
    return attempts
