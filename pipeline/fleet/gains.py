"""Telling the user of a lower precision that gives up accuracy for nothing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.conversion.release.recommend import LEAST_GAIN
from pipeline.core.precisions import EXACT, PRECISIONS
from pipeline.core.variants import Precision
from pipeline.reports.rows import VariantRow


class _Choice(NamedTuple):
    precision: Precision
    speedup: float
    size: int

    def gains_nothing_on(self, other: "_Choice") -> bool:
        is_lower = PRECISIONS[self.precision].bits < PRECISIONS[other.precision].bits
        return is_lower and max(self.speedup / other.speedup, other.size / self.size) < LEAST_GAIN


def warn_where_nothing_is_gained(rows: Sequence[VariantRow], fp32_bytes: Mapping[str, int]) -> None:
    """`rows` are one model's. `fp32_bytes` lets fp32 compete on the targets for which it is not listed."""
    for target, size in fp32_bytes.items():
        own = {row.precision: row for row in rows if row.target == target}
        choices = [] if EXACT.name in own else [_Choice(EXACT.name, 1.0, size)]
        choices += [
            _Choice(row.precision, row.speedup, row.artifact_bytes)
            for row in own.values()
            if row.ok and row.speedup and row.artifact_bytes
        ]
        choices.sort(key=lambda choice: (-PRECISIONS[choice.precision].bits, choice.precision))
        for choice in choices:
            if wider := next(filter(choice.gains_nothing_on, choices), None):
                # It holds no figure, so that the summary says it once for all the models that it is true of.
                own[choice.precision].warnings.append(
                    f"{choice.precision} is neither clearly faster nor clearly smaller than "
                    f"{wider.precision} on this target, and rounds more."
                )
