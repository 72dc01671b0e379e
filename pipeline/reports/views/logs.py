"""Which log explains a variant, and the ends of those logs."""

import re
from concurrent.futures import ThreadPoolExecutor

from rich.text import Text

from pipeline.core.errors import StoreError
from pipeline.core.wording import printable, shorten
from pipeline.reports.rows import RunReport, VariantRow
from pipeline.reports.run_files import run_folder
from pipeline.store import Store

MAX_TAILS = 200
TAIL_LINES = 40
MAX_LINE_LENGTH = 300
_TAIL_BYTES = 1 << 16
_NAMED_IN_ERROR = re.compile(r"\nLog: runs/[^/\n]+/(.+)\Z")
_ADDRESS = re.compile(r"(?<=://)\S+")
_LOG = re.compile(r"logs/((?!\.\./)[^/\\]+/)?[\w.-]*\.log")


def is_log(path: str | None) -> bool:
    """A report is a file like any other, so it must not make us put just any file in a page."""
    return bool(path and _LOG.fullmatch(path))


def cause_of(row: VariantRow) -> str | None:
    """Its error without the line that names the log."""
    return row.error and _NAMED_IN_ERROR.sub("", row.error)


def log_of(row: VariantRow) -> str | None:
    """Relative to the run's folder."""
    named = _NAMED_IN_ERROR.search(row.error or "")
    path = row.log or (named and named[1])
    return path if is_log(path) else None


def read_tails(store: Store, report: RunReport) -> dict[str, str]:
    """Of the variants that were not published, by path. Each cause gets its first log before any a second."""
    by_cause: dict[str | None, list[str]] = {}
    for row in sorted(report.variants, key=lambda row: row.variant):
        if not row.ok and (path := log_of(row)):
            by_cause.setdefault(cause_of(row), []).append(path)
    ranked = sorted((rank, path) for paths in by_cause.values() for rank, path in enumerate(paths))
    paths = list(dict.fromkeys(path for _, path in ranked))[:MAX_TAILS]

    def read(path: str) -> str | None:
        try:
            return _tail(store.read(f"{run_folder(report.run_id)}/{path}"))
        except StoreError:
            return None

    with ThreadPoolExecutor(8) as pool:
        return {path: tail for path, tail in zip(paths, pool.map(read, paths), strict=True) if tail}


def _tail(log: bytes) -> str:
    """As a terminal would have left it: without colours, and with only the last state of a progress bar."""
    lines = log[-_TAIL_BYTES:].decode(errors="replace").rstrip().lstrip("\n").split("\n")[-TAIL_LINES:]
    plain = (Text.from_ansi(line.rstrip().rpartition("\r")[2]).plain.expandtabs(4) for line in lines)
    lines = [_ADDRESS.sub(_without_secrets, line) for line in plain]
    return "\n".join(shorten(printable(line), MAX_LINE_LENGTH) for line in lines)


def _without_secrets(address: re.Match[str]) -> str:
    """A page is passed on, and a library's error may quote a password or a signature that it was given."""
    place, _, query = address[0].partition("?")
    return re.sub(r"^[^/]*@", "<hidden>@", place) + ("?<hidden>" if query else "")
