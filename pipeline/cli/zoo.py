"""The commands about the zoo file itself."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
) -> None:
    """Write a starter zoo that runs as it is."""
    from pipeline.zoo.starter import ZOO_FILE, write_starter

    for file in write_starter(folder):
        print(file)
    print(f"Next: convert-fleet run {shlex.quote(str(folder / ZOO_FILE))}", file=sys.stderr)


def check(zoo: Annotated[Path, typer.Argument(help="The zoo file.")]) -> None:
    """Validate a zoo and print it, resolved, as JSON. Touches neither Ray nor the store."""
    from pipeline.zoo.reader import read_zoo
    from pipeline.zoo.shown import without_secrets

    resolved, written = read_zoo(zoo)
    for warning in resolved.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(json.dumps(without_secrets(resolved, written), indent=2))


def schema() -> None:
    """Print the JSON Schema of the zoo, for editors."""
    from pipeline.zoo.json_schema import zoo_json_schema

    print(json.dumps(zoo_json_schema(), indent=2))


COMMANDS = [init, check, schema]
