"""An output's status, for people."""

from collections.abc import Iterator

from rich.text import Text

from pipeline.core import wording
from pipeline.operations.outputs.status import OutputStatus, VariantStatus
from pipeline.reports.release_row import checkpoint_name
from pipeline.reports.views.terminal import line, table

_COLUMNS = ("variant", "status", "release", "since (UTC)", "checkpoint", "score", "notes")


def status_lines(status: OutputStatus) -> Iterator[Text]:
    served = [each for each in status.variants if not each.retired]
    if rows := list(map(_cells, served)):
        shown = [index for index in range(len(_COLUMNS)) if any(row[index] for row in rows)]
        header, *rows = ([row[index] for index in shown] for row in (_COLUMNS, *rows))
        yield from table(header, rows, left=_COLUMNS)
        yield line()
    for each in served:
        if each.deployed_error:
            yield _remark("failing", _name(each), wording.first_line(each.deployed_error), "bold red")
    for entry in status.withdrawn:
        scope = "every variant" if entry.every_variant else "this variant"
        checkpoint = checkpoint_name(entry.checkpoint)
        text = f"Release {entry.release[:12]}, of {checkpoint}, is held back in {scope}."
        yield _remark("withdrawn", f"{entry.model}/{entry.target}/{entry.precision}", text, "yellow")
    for retired in status.retired:
        yield _remark(
            "retired", retired.model, f"Since {_moment(retired.since)} UTC. {retired.reason}", "dim"
        )
    yield from (_remark("unreadable", subject, error, "bold red") for subject, error in status.errors.items())
    models = wording.plural(len({each.model for each in served}), "model")
    yield line(f"{status.output} serves {wording.plural(len(served), 'variant')} of {models}.", "bold")


def _cells(each: VariantStatus) -> list[str]:
    notes = {
        "NO LONGER PASSES": each.deployed_error,
        "WITHDRAWN: roll it back too": each.withdrawn,
        "recommended": each.recommended,
        "rolled back": each.rolled_back,
        "promoted": each.promoted_from,
        "left the zoo": each.left_the_zoo,
    }
    return [
        _name(each),
        each.status,
        each.release[:12],
        _moment(each.since),
        checkpoint_name(each.checkpoint, each.commit),
        f"{each.task_metric} {wording.number(each.task_score, '.4g')}" if each.task_metric else "",
        ", ".join(note for note, applies in notes.items() if applies),
    ]


def _name(each: VariantStatus) -> str:
    return f"{each.model}/{each.target}/{each.precision}"


def _moment(iso_time: str | None) -> str:
    return iso_time[:16].replace("T", " ") if iso_time else wording.ABSENT


def _remark(kind: str, subject: str, text: str, style: str) -> Text:
    return line(f"{kind:11}", style) + line(f"{subject}: {text}".rstrip())
