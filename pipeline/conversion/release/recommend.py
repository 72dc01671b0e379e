"""Which of a model's variants on one target to deploy, and why. Nothing here reads or writes."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.precisions import PRECISIONS
from pipeline.core.variants import Precision
from pipeline.runtime.recommendation import Recommendation

# Twice what the timings of equal graphs differ by, so that they get the same words whenever they are timed.
LEAST_GAIN = 1.1
# To undo a change, timings would have to swing by its square.
GAIN_WORTH_A_CHANGE = 1.2
# A call of a few microseconds is mostly overhead, and on a busy node its timings swing by as much.
SAVING_WORTH_A_CHANGE_MS = 0.01


class Candidate(NamedTuple):
    """A variant whose current release is fit to deploy."""

    precision: Precision
    size: int
    latency_ms: float | None = None  # None unless its artifact ran
    speedup: float | None = None


def choose(candidates: Sequence[Candidate], last: Recommendation | None) -> tuple[Precision, str]:
    ran = [each for each in candidates if each.latency_ms]
    rivals = {each.precision: each for each in ran or candidates}
    if len(rivals) == 1:
        only = "passes" if len(candidates) == 1 else "passes and has run on this target"
        return next(iter(rivals)), f"The only variant that {only}."
    merits = _merits(list(rivals.values()))
    ranked = sorted(merits, key=lambda name: (-merits[name], name))
    best = ranked[0]
    close = [rivals[name] for name in ranked if merits[best] / merits[name] < LEAST_GAIN]
    least = min(each.size for each in close)
    chosen = min((each.precision for each in close if each.size < least * LEAST_GAIN), key=_rounding)

    if last and last.precision in rivals and last.precision != chosen:
        is_newly_timed = rivals[chosen].speedup and chosen not in last.speedups
        gain, latency_ms = merits[best] / merits[last.precision], rivals[last.precision].latency_ms
        if not is_newly_timed and gain < GAIN_WORTH_A_CHANGE:
            margin = f"{GAIN_WORTH_A_CHANGE:g} times as {'fast' if ran else 'small'}"
            return last.precision, f"It was recommended before, and no variant is {margin}."
        if not is_newly_timed and latency_ms and latency_ms * (1 - 1 / gain) < SAVING_WORTH_A_CHANGE_MS:
            margin = f"{SAVING_WORTH_A_CHANGE_MS:g} ms faster"
            return last.precision, f"It was recommended before, and no variant is {margin}."
    if len(close) == 1:
        lead = merits[best] / merits[ranked[1]]
        if ran:
            return chosen, f"The fastest: it was timed at {lead:.1f} times the speed of {ranked[1]}."
        return chosen, f"The smallest, as none has run: {1 / lead:.0%} of the size of {ranked[1]}."
    other = max((each for each in close if each.precision != chosen), key=lambda each: each.size)
    edge = "smaller" if other.size >= least * LEAST_GAIN else "rounds no more"
    if ran:
        return chosen, f"About as fast as {other.precision}, and {edge}."
    return chosen, f"None has run. It is about as small as {other.precision}, and {edge}."


def _merits(rivals: Sequence[Candidate]) -> dict[Precision, float]:
    """Speedups come first: each was timed in turns with fp32, where latencies may be of different nodes."""
    if all(each.latency_ms and each.speedup for each in rivals):
        return {each.precision: each.speedup or 0 for each in rivals}
    return {each.precision: 1 / (each.latency_ms or each.size) for each in rivals}


def _rounding(precision: Precision) -> tuple[int, int]:
    """Of two that are equally wide, the one that is listed first keeps more digits."""
    return -PRECISIONS[precision].bits, list(PRECISIONS).index(precision)
