"""The serving package, installed by the documented command in an environment that has nothing else."""

import json
import os
import subprocess
import tomllib
import venv

import numpy as np
import pytest
from packaging.requirements import Requirement

import pipeline
from tests.support.clip import pictures
from tests.support.fleet import weights
from tests.support.ray_cluster import REPOSITORY
from tests.support.serving import TEXTS, add_tagger

INSTALL = "pip install ./serve"
HEAVY = {"torch", "ray", "transformers", "pydantic"}
SERVE = """
import json, sys
import pipeline

for name, samples in json.loads(sys.argv[1]).items():
    with pipeline.load(f"out/models/{name}/cpu/fp32", strict=True) as model:
        (answers,) = model.predict(samples).values()
        print(json.dumps([float(value) for answer in answers for value in answer.flat]))
"""


def add_image_model(fleet):
    import onnx

    from tests.support.backend_graphs import graph

    text = "g (float[batch, 3, 4, 4] x) => (float[batch, 48] y) { y = Flatten(x) }"
    onnx.save(graph(text), fleet.folder / "sees.onnx")
    fleet.models["sees"] = {"name": "sees", "source": "sees.onnx", "preprocess": {"image_size": 4}}
    pictures(1)[0].save(fleet.folder / "picture.png")
    return [str(fleet.folder / "picture.png")]


@pytest.mark.slow
def test_it_is_small_and_predicts_and_verifies(fleet, in_process, publish, tmp_path):
    fleet.zoo["defaults"] = {"precisions": ["fp32"]}
    add_tagger(fleet)
    fleet.onnx_model("rows")
    samples = {"tagger": TEXTS, "rows": weights(0, 20, 32).tolist(), "sees": add_image_model(fleet)}
    assert fleet.run().ok

    venv.create(folder := tmp_path / "env", with_pip=True, symlinks=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(program, *arguments, cwd=fleet.folder, exits=0):
        command = [folder / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == exits, done.stdout + done.stderr
        return done.stdout + done.stderr

    assert INSTALL in (REPOSITORY / "docs/guides/serving.md").read_text()
    pins = (REPOSITORY / "constraints.txt").read_text().splitlines()
    (pinned := tmp_path / "pins.txt").write_text("\n".join(p for p in pins if not p.startswith("typer==")))
    call(*INSTALL.split(), "--constraint", pinned, cwd=REPOSITORY)
    assert not HEAVY & {path.name for path in folder.glob("lib/*/site-packages/*")}
    assert sum(file.lstat().st_size for file in folder.rglob("*")) < 300e6

    lines = call("python", "-c", SERVE, json.dumps(samples)).splitlines()
    for (name, given), line in zip(samples.items(), lines, strict=True):
        (expected,) = pipeline.load(fleet.out / f"models/{name}/cpu/fp32").predict(given).values()
        np.testing.assert_allclose(json.loads(line), np.concatenate([e.ravel() for e in expected]), atol=1e-4)
    assert call("convert-fleet", "verify", "out").endswith("3 passed.\n")
    assert "not installed" not in call("convert-fleet", "--version")

    assert "Install convert-fleet in its place" in call("convert-fleet", "run", "zoo.yaml", exits=2)
    assert "Install convert-fleet in its place" in call("python", "-c", "from pipeline import Zoo", exits=1)
    assert "pip install './serve[s3]'" in call("convert-fleet", "verify", "s3://bucket/out", exits=2)
    said = call("convert-fleet", "verify", publish.output / publish(backend="tensorrt-rtx"), exits=1)
    assert "'./serve[rtx]'" in said and "'./serve[emulate]'" in said


def test_it_asks_for_no_version_that_the_full_package_would_refuse():
    def lowest_versions(file):
        project = tomllib.loads((REPOSITORY / file).read_text())["project"]
        listed = [project["dependencies"], *project["optional-dependencies"].values()]
        needs = (Requirement(each) for group in listed for each in group)
        return {(each.name, s.version) for each in needs for s in each.specifier if s.operator == ">="}

    assert lowest_versions("serve/pyproject.toml") <= lowest_versions("pyproject.toml")
