"""Rows and reports with everything but the point of a test filled in."""

from typer.testing import CliRunner

from pipeline.cli.commands import app
from pipeline.reports.rows import RunReport, StageRow, VariantRow

STARTED_AT = 1_800_000_000.0
HOSTILE = '=cmd()|[bold]<img src=x onerror="window.pwned=1"></script>\x1b]0;title\x07\x9b2J\u202e'


def variant(model="resnet", target="cpu", precision="fp32", status="validated", **fields):
    if status in ("validated", "built"):
        measured = {"cosine": 0.9999, "relative_error": 0.01, "artifact_bytes": 1_000_000}
        fields = {**measured, "release": f"models/{model}/{target}/{precision}/abc", **fields}
    return VariantRow(model=model, target=target, precision=precision, status=status, **fields)


def stage(name="export", outcome="ran", model="resnet", **fields):
    return StageRow(model=model, stage=name, outcome=outcome, **fields)


def run(*variants, run_id="20270115-080000-aaaa", **fields):
    return RunReport(run_id, STARTED_AT, STARTED_AT + 75, variants=list(variants), **fields)


def fleet(models=1000):
    """Four variants a model. The H100 is missing for all, and one model fails."""
    rows = []
    for index in range(models):
        name = f"model-{index:04}"
        for precision in ("fp16", "int8"):
            rows.append(variant(name, "h100", precision, "unschedulable", error="No H100 came in 10m."))
            if index == 7:
                rows.append(
                    variant(name, "cpu", precision, "failed", failed_stage="export", error="Bad key.")
                )
            else:
                measured = {"relative_error": (index + 1) * 1e-5, "latency_ms": 1 + index % 50}
                rows.append(variant(name, "cpu", precision, **measured))
    return run(*rows)


def command(*arguments):
    """Runs convert-fleet in this process. The FleetError that would be its exit 2 is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def scored(model="resnet", target="cpu", precision="int8", status="validated", score=0.95, **fields):
    """A variant with every figure of a classifier that has labels. PyTorch scores 0.96."""
    drop = 0.96 - score
    figures = {
        **{"task_metric": "accuracy", "task_score": score, "reference_score": 0.96, "task_drop": drop},
        **{"task_drop_low": drop - 0.004, "task_drop_high": drop + 0.004, "task_conclusive": True},
        **{"task_samples": 2000, "task_samples_available": 50_000, "latency_ms": 12.5, "speedup": 2.5},
    }
    return variant(model, target, precision, status, **figures | fields)
