"""The arguments and options that several commands take."""

import os
from typing import Annotated, Any

import typer

from pipeline.core.errors import UsageError
from pipeline.store import Buckets


def argument(name: str, meaning: str, **settings: Any) -> Any:
    return typer.Argument(metavar=name, help=meaning, **settings)


def option(value: str, meaning: str, **settings: Any) -> Any:
    return typer.Option(metavar=value, help=meaning, **settings)


def flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


def no_file(location: str) -> str:
    """Some commands take the zoo and others its output, so the two are easily mixed up."""
    if os.path.isfile(location):  # noqa: PTH113 (Path raises where it may not look)
        raise UsageError(
            f"{location} is a file, and this command takes a folder or an s3:// prefix",
            "If the file is a zoo, give the place that its `output:` names.",
        )
    return location


def buckets_of(zoo: str | None) -> Buckets:
    if zoo is None:
        return {}
    from pipeline.api import load_zoo

    return load_zoo(zoo).buckets


BucketsFrom = Annotated[
    str | None, option("FILE", "Reach buckets with the profiles and endpoints in this zoo's `buckets`.")
]
ZooFile = Annotated[str, argument("ZOO", "The zoo's YAML file.")]
Output = Annotated[str, argument("OUTPUT", "The zoo's output: a folder or s3:// prefix.", callback=no_file)]
Address = Annotated[
    str | None,
    option("ADDR", "The Ray cluster to join. By default $RAY_ADDRESS, or else this machine."),
]
Force = Annotated[bool, flag("--force", "Ignore the cache: run every stage and publish again.")]
AcceptBreaking = Annotated[
    bool, flag("--accept-breaking", "Publish even if new inputs or outputs would break callers.")
]
