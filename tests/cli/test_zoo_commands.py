import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file

from pipeline.api import load_zoo
from pipeline.cli.zoo import check, init, schema
from pipeline.core.errors import UsageError
from pipeline.zoo.json_schema import zoo_json_schema
from tests.support.usercode import imported
from tests.support.zoos import HEAD, write_zoo, zoo_text

ROOT = Path(__file__).parents[2]


def test_init_writes_a_checkpoint_that_fits_its_architecture(tmp_path):
    init(tmp_path / "new")
    zoo = load_zoo(tmp_path / "new" / "zoo.yaml")
    (model,) = zoo.models
    assert zoo.warnings == ()
    with imported(tmp_path / "new", "nets:Ranker") as factory:
        module = factory(**model.architecture.args)
        module.load_state_dict(load_file(model.source))
        assert module(torch.ones(2, model.inputs["features"].shape[1]))["scores"].shape == (2, 16)


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "nets.py").write_text("mine")
    with pytest.raises(UsageError, match=r"nets\.py already exists"):
        init(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"nets.py": "mine"}
    with pytest.raises(UsageError, match="cannot be written"):
        init(tmp_path / "nets.py")


def test_check_prints_json_and_warnings_and_no_secret(tmp_path, capsys):
    head = HEAD + "notify: {webhook: 'https://hooks.example.com/hunter2'}\n"
    arguments = "{api_key: hunter2, db: 'postgres://me:hunter2@db/x', pad_token: '[PAD]'}"
    file = write_zoo(
        tmp_path,
        zoo_text("precisions: int8", f"architecture: {{factory: 'a:b', args: {arguments}}}", head=head),
    )
    check(file)
    out, err = capsys.readouterr()
    assert json.loads(out)["models"][0]["architecture"]["args"]["pad_token"] == "[PAD]"
    assert "warning: m has no calibration data" in err
    assert "hunter2" not in out + err + repr(load_zoo(file).notify)


def test_check_knows_the_graph_passes(tmp_path):
    with pytest.raises(UsageError, match=r"zoo\.yaml:7: .*Did you mean 'fold_constants'"):
        check(write_zoo(tmp_path, zoo_text("skip_passes: fold_constant")))


def test_check_imports_nothing_heavy():
    code = "import sys, pipeline.cli.zoo as z; z.check(sys.argv[1]); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", code, ROOT / "configs/demo.yaml"], capture_output=True, text=True
    )
    loaded = set(done.stderr.split())
    assert "pipeline.zoo.reader" in loaded
    assert not loaded & {"torch", "ray", "numpy", "boto3", "onnx", "pyarrow"}


def test_the_schema_takes_zoos_as_people_write_them(capsys):
    schema()
    document = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(document)
    validator = jsonschema.Draft202012Validator(document)
    read = YAML(typ="safe").load
    for file in [*ROOT.glob("configs/**/*.yaml"), ROOT / "pipeline/zoo/templates/zoo.yaml"]:
        validator.validate(read(file))
    for line in (
        "precisions: FP16",
        "dims: {n: [1, 2, 3]}",
        "data: photos/",
        "validation:\n      samples: ${N}",
    ):
        validator.validate(read(zoo_text(line)))
    for line in ("precision: fp16", "calibration: {samples: many}", "dims: {n: {mn: 1}}", "trust_pickle: 3"):
        assert not validator.is_valid(read(zoo_text(line)))


def test_every_key_is_described_with_its_default():
    document = zoo_json_schema()
    sections = {"Zoo": document, **document["$defs"]}
    keys = {name: section.get("anyOf", [section])[0]["properties"] for name, section in sections.items()}
    assert all(key["description"].endswith(".") for section in keys.values() for key in section.values())
    assert "inherited_dims" not in keys["Model"]
    assert keys["Calibration"]["samples"]["default"] == 512
    assert keys["Model"]["source"]["description"].endswith("It is required.")
    assert "0.9999 in fp32" in keys["Tolerance"]["min_cosine"]["description"]
