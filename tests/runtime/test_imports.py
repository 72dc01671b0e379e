"""A serving machine needs nothing that builds."""

import subprocess
import sys

from tests.support.releases import linear, towers

SERVE = """
import sys, warnings
sys.modules.update(dict.fromkeys(["pydantic", "torch", "ray", "transformers", "onnxscript", "ruamel"]))
warnings.simplefilter("ignore", RuntimeWarning)  # that there is no GPU for the engine
from pathlib import Path
import numpy as np
import pipeline
from pipeline.runtime.verify import verify
from pipeline.store import open_store

for pointer in Path(sys.argv[1]).rglob("current.json"):
    with pipeline.load(pointer.parent) as model:
        assert model({spec.name: np.ones((2, 32)) for spec in model.inputs})
kinds = [finding.kind for finding in verify(open_store(sys.argv[1])) if finding.kind != "note"]
assert len(kinds) == 3 and set(kinds) <= {"passed", "graph only"}, kinds
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("pipeline.")}))
"""


def test_load_and_verify_import_only_the_runtime(publish, out):
    publish(linear())
    publish(towers(), name="towers")
    publish(backend="tensorrt-rtx", name="engine")
    result = subprocess.run([sys.executable, "-c", SERVE, out], capture_output=True, text=True)
    assert result.stdout.split() == ["core", "runtime", "store"], result.stderr
