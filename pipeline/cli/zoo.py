"""The commands about the zoo file itself."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

from pipeline.cli.parameters import ZooFile, argument
from pipeline.conversion.engine.dialects import pass_names


def init(folder: Annotated[Path, argument("DIR", "The folder to write it to.")] = Path()) -> None:
    """Write a starter zoo that runs as it is.

    It comes with a small checkpoint, its code and its data. Example: `convert-fleet init my-zoo`

    Exits with 0, or with 2 if any of the files is there already. Nothing is overwritten.
    """
    from pipeline.zoo.starter import ZOO_FILE, write_starter

    print(*write_starter(folder), sep="\n")
    print(f"Next: convert-fleet run {shlex.quote(str(folder / ZOO_FILE))}", file=sys.stderr)


def check(zoo: ZooFile) -> None:
    """Find the mistakes in a zoo file.

    Each is listed with its file and line. A zoo that has none is printed as JSON, with every default filled
    in. No checkpoint or data is opened: `doctor` looks for those. Example: `convert-fleet check zoo.yaml`

    Exits with 0 if the zoo is valid, and with 2 if it is not.
    """
    from pipeline.zoo.reader import read_zoo
    from pipeline.zoo.shown import without_secrets

    resolved, written = read_zoo(zoo, pass_names)
    print(json.dumps(without_secrets(resolved, written), indent=2), flush=True)
    print(*(f"warning: {text}" for text in resolved.warnings), f"{zoo} is valid.", sep="\n", file=sys.stderr)


def schema() -> None:
    """Print the JSON Schema of a zoo, for editors.

    Example: `convert-fleet schema > zoo.schema.json`. Exits with 0.
    """
    from pipeline.zoo.json_schema import zoo_json_schema

    print(json.dumps(zoo_json_schema(pass_names()), indent=2))
