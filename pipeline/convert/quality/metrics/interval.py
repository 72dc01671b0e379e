"""How far a figure of a whole set might be from the one that endless samples would give."""

import math
from collections.abc import Callable

import numpy as np
from scipy import stats

# A figure of the samples for which a mask is true, or NaN if they do not define it.
OnSubset = Callable[[np.ndarray], float]

_TAIL = 0.025
# Something that was never seen in n samples may still befall this many in n.
_UNSEEN = -math.log(_TAIL)


def half_width(figure: OnSubset, samples: int, groups: int, one_sample: float) -> float:
    """Of the 95% interval. `one_sample` is how much a single sample can move the figure.

    A jackknife leaves out each of some random groups in turn. That takes far fewer evaluations than a
    bootstrap, and repeats no sample. Alone, it would be sure of a few samples that happen to agree.
    """
    groups = min(groups, samples)
    group_of = np.random.default_rng(0).permutation(samples) % groups
    figures = np.array([figure(group_of != group) for group in range(groups)] if groups > 1 else [])
    figures = figures[np.isfinite(figures)]
    seen = 0.0
    if (freedom := len(figures) - 1) > 0:
        seen = stats.t.isf(_TAIL, freedom) * math.sqrt(freedom * figures.var())
    return math.hypot(seen, _UNSEEN * one_sample)


def effective_samples(counts: np.ndarray) -> float:
    """What samples are worth to a metric that weighs classes equally, given how many each class has."""
    counts = counts[counts > 0]
    return float(len(counts) ** 2 / (1 / counts).sum()) if counts.size else 1.0
