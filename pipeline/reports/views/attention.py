"""What in a run needs a person, with the variants that share a cause gathered together."""

from dataclasses import dataclass, field

from pipeline.core.variants import Variant
from pipeline.reports.rows import RunReport
from pipeline.reports.views.logs import cause_of, log_of

# What to try besides the error's own remedy. A rejection has none: what mends one cause worsens another.
_NEXT_STEPS = {
    "failed": "Fix the cause and run again: finished stages are cached.",
    "deployed": "Roll back to a release that passes, or fix the cause so that a new one replaces it.",
}


@dataclass
class Concern:
    kind: str  # a status, "deployed" or "warning"
    stage: str | None
    text: str
    log: str | None = None  # of the first variant that has one, relative to the run's folder
    variants: list[Variant] = field(default_factory=list)

    @property
    def title(self) -> str:
        if self.kind == "deployed":
            return "DEPLOYED AND NO LONGER PASSES"
        if (self.kind, self.stage) == ("rejected", "publish"):
            return "held back"
        return f"{self.kind} in {self.stage}" if self.stage and self.kind == "failed" else self.kind

    @property
    def next_step(self) -> str | None:
        return _NEXT_STEPS.get(self.kind)


def alarms(report: RunReport) -> list[Concern]:
    """What is said before all else: current releases that no longer pass, and the run's own warnings."""
    rows = report.deployed_failing
    failing = [Concern("deployed", None, row.deployed_error or "", variants=[row.variant]) for row in rows]
    return [*failing, *(Concern("warning", None, text) for text in report.warnings)]


def problems(report: RunReport) -> list[Concern]:
    """The variants that were not published: failures first, and of those the most widespread."""
    found: dict[tuple, Concern] = {}
    for row in sorted((row for row in report.variants if not row.ok), key=lambda row: row.variant):
        # Each model has a log of its own, which must not make one cause look like many.
        cause = (row.status, row.failed_stage, cause_of(row) or "No cause was recorded.")
        concern = found.setdefault(cause, Concern(*cause))
        concern.log = concern.log or log_of(row)
        concern.variants.append(row.variant)
    order = ["failed", "rejected", "unschedulable"]
    return sorted(found.values(), key=lambda concern: (order.index(concern.kind), -len(concern.variants)))


def warnings(report: RunReport) -> list[Concern]:
    found: dict[str, Concern] = {}
    for row in sorted(report.variants, key=lambda row: row.variant):
        for text in dict.fromkeys(row.warnings):
            found.setdefault(text, Concern("warning", None, text)).variants.append(row.variant)
    return sorted(found.values(), key=lambda concern: -len(concern.variants))
