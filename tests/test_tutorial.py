"""Follows docs/tutorial.md: saves its files, types its commands, and compares what they print."""

import os
import re
import subprocess
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import pytest

import pipeline

ROOT = Path(__file__).parents[1]
FOLDER_ON_THE_PAGE = "/home/you/digits"


def wording(text):
    """Without the figures, ids and spacing, which differ from machine to machine."""
    return re.sub(r"(\b\d[\w.%-]* ?)+", "# ", " ".join(text.split()))


def type_in(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"$ {command}\n{done.stdout}"
    return done.stdout.replace(str(folder), FOLDER_ON_THE_PAGE)


def follow(page, folder):
    """Yields all that the commands print. An `sh` block is the install, which is left out."""
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language in ("python", "yaml"):
            (folder / re.match(r"# (\S+)\n", block)[1]).write_text(block)
        elif language != "sh":
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                command, _, shown = step.partition("\n")
                printed = type_in(command, folder)
                is_as_shown = OutputChecker().check_output(wording(shown), wording(printed), ELLIPSIS)
                assert is_as_shown, f"The page is out of date.\n$ {command}\n{printed}"
                yield printed


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(tmp_path):
    printed = "".join(follow((ROOT / "docs/tutorial.md").read_text(), tmp_path))

    first, first_int8, second, second_int8 = map(int, re.findall(r"reads (\d+) of 297", printed))
    assert 200 < first < second - 6
    assert (first_int8, second_int8) == pytest.approx((first, second), abs=3)

    out = tmp_path / "out"
    retrained = pipeline.read_report(out, table="stages").to_pylist()
    assert [row["outcome"] for row in retrained if row["stage"] == "export"] == ["cached"]

    again = pipeline.run(tmp_path / "zoo.yaml")
    assert not [row for row in again.stages if row.outcome == "ran"]
    variants = {row.precision: row for row in again.variants}
    assert variants["int8"].artifact_bytes < variants["fp32"].artifact_bytes / 3
    assert len(list(out.glob("models/digits/cpu/int8/*/manifest.json"))) == 2
    served = tmp_path / "repository/digits/1/model.onnx"
    assert served.read_bytes() == (out / variants["int8"].release / "model.onnx").read_bytes()
