#!/usr/bin/env python3
"""`convert-fleet run` as a Ray job: ray job submit -- jobs/convert_fleet.py [ZOO] [run's flags]"""

import os
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
FLAGS_WITH_A_VALUE = ("--address", "--output", "--only")


def names_a_zoo(arguments: list[str]) -> bool:
    pairs = zip(["", *arguments], arguments, strict=False)
    return any(not word.startswith("-") and before not in FLAGS_WITH_A_VALUE for before, word in pairs)


def default_zoo() -> str:
    if zoo := os.environ.get("CONVERT_FLEET_ZOO"):
        return zoo
    print(
        "warning: no zoo is named and CONVERT_FLEET_ZOO is not set: running configs/demo.yaml",
        file=sys.stderr,
    )
    return str(REPOSITORY / "configs" / "demo.yaml")


if __name__ == "__main__":
    sys.path.insert(0, str(REPOSITORY))
    from pipeline.cli import main

    given = sys.argv[1:]
    main(["run", *given] if names_a_zoo(given) or "--help" in given else ["run", default_zoo(), *given])
