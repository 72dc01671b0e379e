"""Data factories whose samples show which number their code read."""

import textwrap

import numpy as np

from pipeline.core.batches import read_batches
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.history import History
from tests.support.fleet import weights
from tests.support.stages import LocalStages

ROWS = weights(7, 16, 32)
HEAD = """
import glob, importlib, os, pathlib, sqlite3, subprocess, sys, tempfile, urllib.request
from concurrent.futures import ThreadPoolExecutor
import numpy as np
HERE = pathlib.Path(__file__).parent
"""
SAMPLES = """
def samples(**args):
    rows = np.random.default_rng(7).normal(size=(16, 32)).astype("float32")
    yield from ({"x": row} for row in rows * float(number(**args)))
"""


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(str(text))


def with_data(fleet, body, name="net", file="data.py", **args):
    """A model whose samples are ROWS times what `body` returns."""
    function = f"def number(place=None):\n{textwrap.indent(body, '    ')}\n"
    write(fleet.folder / file, HEAD + function + SAMPLES)
    fleet.onnx_model(name, data={"validation": {"factory": f"{file}:samples", "args": args}})


def number_validated_on(fleet, name="net"):
    stages = LocalStages(fleet.folder / "reader")
    stages.cache = Cache(str(fleet.out))
    folder = stages.folder(History(stages.cache, name).last_in(f"{name} samples").record)
    rows = np.concatenate([batch.arrays["x"] for batch in read_batches(folder / "validation")])
    return round(float(np.abs(rows).max() / np.abs(ROWS).max()), 3)


def reasons(fleet, stage):
    return " ".join(planned.reason for planned in fleet.plan().to_run if planned.stage == stage)
