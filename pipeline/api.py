"""The functions that take a zoo."""

import os
from collections.abc import Sequence

from pipeline.convert.engine.dialects import pass_names
from pipeline.core.errors import StoreError, UsageError
from pipeline.fleet.plan import Plan, make_plan
from pipeline.fleet.run import run_zoo
from pipeline.fleet.telling import telling_of_failure
from pipeline.reports.rows import RunReport
from pipeline.store import open_store
from pipeline.zoo.reader import read_zoo
from pipeline.zoo.safe_output import require_safe_output
from pipeline.zoo.schema import Zoo

Location = str | os.PathLike[str]


def load_zoo(path: Location) -> Zoo:
    """Read a zoo and the files it includes. Raises ZooError, with a `file:line:` for each problem."""
    return read_zoo(path, pass_names)[0]


def plan(zoo: Zoo | Location, *, output: Location | None = None, only: str | Sequence[str] = ()) -> Plan:
    """What `run` would do, what is cached, and why. Writes nothing and starts no Ray."""
    return make_plan(_resolved(zoo, output), _globs(only))


def run(
    zoo: Zoo | Location,
    *,
    address: str | None = None,
    output: Location | None = None,
    only: str | Sequence[str] = (),
    force: bool = False,
    accept_breaking: bool = False,
) -> RunReport:
    """Convert the zoo's models and publish those that pass.

    A model's failure is a row of the report. `UsageError` means that nothing was started.
    `accept_breaking` publishes a model whose inputs or outputs would break its current release's callers.
    """
    with telling_of_failure(zoo):
        zoo = zoo if isinstance(zoo, Zoo) else load_zoo(zoo)
    with telling_of_failure(zoo):
        return run_zoo(_resolved(zoo, output), address, _globs(only), force, accept_breaking)


def _resolved(zoo: Zoo | Location, output: Location | None) -> Zoo:
    zoo = zoo if isinstance(zoo, Zoo) else load_zoo(zoo)
    if output is not None:
        if not os.fspath(output).strip():
            raise UsageError("The output is empty", "Give a folder or s3://bucket/prefix.")
        try:
            zoo = zoo.model_copy(update={"output": open_store(os.fspath(output)).uri()})
        except StoreError as error:
            raise UsageError(error.cause, error.remedy) from error
    require_safe_output(zoo)
    return zoo


def _globs(only: str | Sequence[str]) -> tuple[str, ...]:
    return (only,) if isinstance(only, str) else tuple(only)
