"""The gate of a model that generates: how far its next token's distribution is from the original's."""

import math

from pipeline.core.tolerance import Limits
from pipeline.runtime.judging.figures import Figures, Metrics
from pipeline.runtime.judging.verdict import held, most_kl_of_one_call
from pipeline.runtime.runners.protocol import LOGITS

_SCATTER = 18  # of a mean over one token: KL divergences have a long tail, and neighbours move together


def judge_generation(metrics: Metrics, limits: Limits) -> list[str]:
    """What was missed, in words. The limit is on a mean, so a case of few tokens may lie further off."""
    assert limits.max_kl is not None
    figures = metrics.outputs.get(LOGITS, Figures())
    missed = [f"the next token {miss}" for miss in _misses(figures, limits.max_kl)]
    if (least := limits.min_top1_agreement) is not None and not figures.problem:
        misses = held("top-1 agreement", figures.top1_agreement, "min_top1_agreement", least)
        missed += [f"the next token {miss}" for miss in misses]
    for case, outputs in metrics.shapes.items():
        figures = outputs.get(LOGITS, Figures())
        most = limits.max_kl * (1 + _SCATTER / math.sqrt(figures.samples or 1))
        misses_here = _misses(figures, min(most, most_kl_of_one_call(limits) or 0))
        missed += [f"at the {case}, the next token {miss}" for miss in misses_here]
    return missed


def _misses(figures: Figures, most: float) -> list[str]:
    if figures.problem:
        return [figures.problem]
    misses = held("mean KL divergence", figures.kl, "max_kl", most)
    return [f"{miss} (over {figures.samples or 0:,} tokens)" for miss in misses]
