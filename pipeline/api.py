"""The functions that convert: those that take a zoo, and the one that needs none."""

import os
from collections.abc import Sequence
from typing import Any

from pipeline.conversion.engine.dialects import pass_names
from pipeline.core.errors import StoreError, UsageError
from pipeline.fleet.one_model.from_memory import FromMemory
from pipeline.fleet.one_model.run import convert_one, reworded
from pipeline.fleet.plan import Plan, make_plan
from pipeline.fleet.run import run_zoo
from pipeline.fleet.telling import telling_of_failure
from pipeline.reports.rows import RunReport
from pipeline.store import open_store
from pipeline.zoo.one_model.request import Request, settings_of
from pipeline.zoo.one_model.rewording import in_arguments
from pipeline.zoo.reader import read_zoo
from pipeline.zoo.safe_output import require_safe_output
from pipeline.zoo.schema import Zoo

Location = str | os.PathLike[str]


def load_zoo(path: Location) -> Zoo:
    """Read a zoo and the files it includes. Raises ZooError, with a `file:line:` for each problem."""
    return read_zoo(path, pass_names)[0]


def plan(zoo: Zoo | Location, *, output: Location | None = None, only: str | Sequence[str] = ()) -> Plan:
    """What `run` would do, what is cached, and why. Writes nothing and starts no Ray."""
    return make_plan(_resolved(zoo, output), _several(only))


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
        return run_zoo(_resolved(zoo, output), address, _several(only), force, accept_breaking)


def convert(
    source: Any,
    example_inputs: Any = None,
    *,
    target: str | Sequence[str] = "cpu",
    precision: str | Sequence[str] | None = None,
    data: Any = None,
    output: Location = "out",
    name: str | None = None,
    validation_data: Any = None,
    columns: str | Sequence[str] | None = None,
    labels: Any = None,
    metric: Any = None,
    max_drop: float | None = None,
    backend: str | None = None,
    address: str | None = None,
    force: bool = False,
    accept_breaking: bool = False,
    **keys: Any,
) -> RunReport:
    """Convert one model, publish what passes, and print the zoo that does the same.

    `source` is a location, or an `nn.Module` with `example_inputs`. The data and the labels may be locations
    or arrays. `keys` are any other keys of a zoo's model. Failures are reported as by `run`.
    """
    with reworded(in_arguments):
        memory = FromMemory(source, name, os.fspath(output))
        location, keys = memory.source(example_inputs, keys)
        settings = settings_of(
            **keys,
            data=memory.samples(data, "data"),
            validation_data=memory.samples(validation_data, "validation_data"),
            columns=columns,
            labels=memory.labels(labels),
            metric=metric,
            max_drop=max_drop,
            precision=precision,
        )
        request = Request(
            source=location,
            name=memory.name,
            output=os.fspath(output),
            targets=_several(target),
            backend=backend,
            settings=settings,
        )
        return convert_one(
            request, memory.files, in_arguments, address=address, force=force, accept_breaking=accept_breaking
        )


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


def _several(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
