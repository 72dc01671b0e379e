"""The files under `runs/` in an output."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice

import msgspec
import pyarrow as pa

from pipeline.core.errors import NotFoundError, UsageError
from pipeline.reports.arrow_form import FORMAT_VERSION, SCHEMAS, VERSION_KEY, TableName, to_rows, to_table
from pipeline.reports.rows import RunReport
from pipeline.store import Buckets, Store, open_store

LATEST = "runs/latest.json"
_DAMAGE = (pa.ArrowException, msgspec.MsgspecError, OSError, ValueError, KeyError, TypeError, RecursionError)
_FACTS = ("started_at", "finished_at", "interrupted", "only", "gpu_seconds_held", "zoo", "warnings")
_RUN_ID = re.compile(r"\w[\w.:+-]{0,127}")


def run_folder(run_id: str) -> str:
    if not _RUN_ID.fullmatch(run_id):
        raise UsageError(f"{run_id[:130]!r} is not a run id", "Give the name of a folder under runs/.")
    return f"runs/{run_id}"


def write_run(store: Store, report: RunReport) -> None:
    """Tables, then run.json, then latest.json: each of the two implies that what came before it is whole."""
    folder = run_folder(report.run_id)

    def write_table(name: TableName) -> None:
        store.write(f"{folder}/{name}.arrow", ipc_bytes(to_table(name, report.run_id, getattr(report, name))))

    def advance(latest: bytes | None) -> bytes | None:
        if latest is not None and _named_run(latest) > report.run_id:
            return None
        return json.dumps({"run_id": report.run_id}).encode()

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        list(pool.map(write_table, SCHEMAS))
    store.write(f"{folder}/run.json", json.dumps(run_facts(report), indent=2).encode())
    store.update(LATEST, advance)


def run_facts(report: RunReport) -> dict[str, object]:
    """The content of run.json, which has counts in place of the rows."""
    return {
        "format_version": FORMAT_VERSION,
        "run_id": report.run_id,
        **{name: getattr(report, name) for name in (*_FACTS, "gpu_seconds_used", "ok")},
        "variants": report.status_counts,
        "deployed_failing": len(report.deployed_failing),
        "stages": report.outcome_counts,
    }


def ipc_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def latest_run_id(store: Store) -> str:
    try:
        run_id = _named_run(store.read(LATEST))
    except NotFoundError:
        raise UsageError(
            f"There is no run in this output: {store.uri(LATEST)} does not exist",
            "Give the `output:` of a zoo that has been run.",
        ) from None
    if not run_id:
        raise UsageError(f"{store.uri(LATEST)} is damaged", "Name a run with --run; the next run repairs it.")
    return run_id


def recorded_runs(store: Store) -> Iterator[str]:
    """Newest first. A run that is under way or was killed has only logs, and a user's folder is no run."""
    for run_id in reversed(store.folders("runs")):
        with suppress(NotFoundError):
            if _named_run(store.read(f"runs/{run_id}/run.json")) == run_id:
                yield run_id


def read_run(store: Store, run_id: str | None = None, *, tables: Iterable[TableName] = SCHEMAS) -> RunReport:
    run_id = run_id or latest_run_id(store)
    with _reading(store, run_id, "run.json") as (data, uri):
        facts = json.loads(data)
        _check_version(facts["format_version"], uri)
        report = msgspec.convert(facts | {"run_id": run_id, "variants": [], "stages": []}, RunReport)
    for name in tables:
        setattr(report, name, to_rows(name, read_table(store, run_id, name)))
    return report


def read_table(store: Store, run_id: str, name: TableName) -> pa.Table:
    if name not in SCHEMAS:
        raise UsageError(f"A report has no table {name!r}", f"Choose one of {', '.join(SCHEMAS)}.")
    with _reading(store, run_id, f"{name}.arrow") as (data, uri):
        table = pa.ipc.open_file(data).read_all()
        _check_version(int(table.schema.metadata[VERSION_KEY]), uri)
        table.validate(full=True)
    # With the columns that have been added since, so that every run reads alike.
    return pa.concat_tables([SCHEMAS[name].empty_table(), table], promote_options="default")


def read_report(
    output: str | os.PathLike[str],
    run_id: str | None = None,
    *,
    table: TableName = "variants",
    buckets: Buckets | None = None,
) -> pa.Table:
    """A table of the latest run in an output, or of the run named: a row per variant, stage or layer."""
    store = open_store(os.fspath(output), buckets)
    return read_table(store, run_id or latest_run_id(store), table)


def read_history(
    output: str | os.PathLike[str], *, table: TableName = "variants", buckets: Buckets | None = None
) -> pa.Table:
    """A table of every run in an output, as one, oldest first."""
    store = open_store(os.fspath(output), buckets)
    run_ids = sorted(recorded_runs(store)) or [latest_run_id(store)]
    with ThreadPoolExecutor(8) as pool:
        tables = list(pool.map(lambda run_id: read_table(store, run_id, table), run_ids))
    return pa.concat_tables(tables, promote_options="default")


@contextmanager
def _reading(store: Store, run_id: str, name: str) -> Iterator[tuple[bytes, str]]:
    """A run's file and its URI. A failure to parse it inside the block becomes an error that names it."""
    path = f"{run_folder(run_id)}/{name}"
    try:
        data = store.read(path)
    except NotFoundError:
        recent = list(islice(recorded_runs(store), 3))
        remedy = f"The latest runs are {', '.join(recent)}." if recent else "This output has no runs."
        raise UsageError(f"Run {run_id} has no report: {store.uri(path)} does not exist", remedy) from None
    try:
        yield data, store.uri(path)
    except _DAMAGE as error:
        raise UsageError(f"{store.uri(path)} is damaged ({error})", "Name another run.") from error


def _check_version(version: int, uri: str) -> None:
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{uri} has format version {version}, and this convert-fleet reads version {FORMAT_VERSION}",
            "Upgrade convert-fleet.",
        )


def _named_run(facts: bytes) -> str:
    """Empty if that latest.json or run.json is damaged."""
    try:
        run_id = json.loads(facts)["run_id"]
        return run_id if _RUN_ID.fullmatch(run_id) else ""
    except _DAMAGE:
        return ""
