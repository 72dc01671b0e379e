"""What came from the environment is shown as it was written, wherever it stands."""

import json

import pytest

from pipeline.api import load_zoo
from pipeline.cli.zoo import check
from tests.support.zoos import HEAD, problems_of, write_zoo, zoo_text

SECRET = "hunter2\\" + "xyzzy" * 60


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in {"S": SECRET, "PIN": "7391", "ROOT": "../hunter2/", "WORD": "hunter2"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def checked(tmp_path, capsys):
    def run(text):
        check(write_zoo(tmp_path, text))
        out, err = capsys.readouterr()
        assert not any(part in out + err for part in ("hunter2", "xyzzy", "7391"))
        return json.loads(out), err

    return run


def test_arguments_are_shown_as_written_whatever_their_names(tmp_path, checked):
    args = {
        "github_token": "${S}",
        "api_key": "${S}",
        "headers": {"Authorization": "Bearer ${S}", "${WORD}": 1},
        "mirrors": ["plain", {"url": "https://me:${S}@host/x"}],
        "width": 8,
    }
    written = json.dumps(args)
    text = zoo_text(
        f"architecture: {{factory: 'a:b', args: {written}}}",
        f"data: {{validation: {{factory: 'a:c', args: {written}}}}}",
        f"tolerance: {{FP32: {{metric: {{function: 'a:d', min: 0, args: {written}}}}}}}",
    )
    (model,) = checked(text)[0]["models"]
    assert model["architecture"]["args"] == model["data"]["validation"]["args"] == args
    assert model["tolerance"]["FP32"]["metric"]["args"] == args
    zoo = load_zoo(tmp_path / "zoo.yaml")
    assert zoo.models[0].architecture.args["headers"]["Authorization"] == f"Bearer {SECRET}"
    assert "hunter2" not in repr(zoo)


def test_numbers_paths_and_inherited_values_are_shown_as_written(checked, monkeypatch):
    monkeypatch.setenv("HOOK", "https://hooks.example.com/hunter2")
    zoo, warnings = checked("""
        output: ${ROOT}/out
        notify: {webhook: "${HOOK}"}
        targets: {"${WORD}": onnxruntime}
        defaults:
          architecture:
            factory: ${ROOT}/nets.py:Net
            args:
              pin: ${PIN}
          timeout: ${UNSET:-1m}
        models:
          - name: m-${WORD}
            source: ${ROOT}/m.pt
            data: ${ROOT}/photos
            inputs: {x: [batch, "${PIN}"]}
            dims: {batch: [1, 2, "${PIN}"]}
    """)
    (model,) = zoo["models"]
    assert (zoo["output"], zoo["notify"]["webhook"]) == ("${ROOT}/out", "<hidden>")
    assert model["architecture"]["args"] == {"pin": "${PIN}"} and model["timeout"] == 60
    assert model["dims"] == [{"batch": [1, 2, "${PIN}"]}] and model["targets"] == ["${WORD}"]
    assert "m-${WORD} needs ${ROOT}/m.pt, which does not exist" in warnings


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("timeout: ${S}", "'${S}' is not a duration"),
        ("precisions:\n      - fp32\n      - a-${S}", "'a-${S}' is not known"),
        ("validation: {samples: '${S}'}", "and is '${S}'"),
        ("architecture:\n      ${S}", "'${S}' names no callable"),
        ("targets: ${S}", "unknown target '${S}'"),
        ("inputs: {x: {dtype: '${S}', shape: [1]}}", "'${S}' is not known"),
        ("calibration:\n      percentile: ${PIN}", "is ${PIN}, which is out of range"),
        ("dims:\n      n:\n        min: ${PIN}\n        opt: 2\n        max: 3", "min (${PIN}) is above max"),
        ("${S}: 1", "unknown key '${S}'"),
    ],
)
def test_a_problem_quotes_the_value_as_written(tmp_path, line, said):
    (problem,) = problems_of(tmp_path, zoo_text(line))
    assert said in problem


def test_a_name_or_an_include_is_quoted_as_written(tmp_path):
    text = HEAD + "include: ${ROOT}/more.yaml\nmodels: [{name: '${S}', source: m.pt}]"
    include, name = problems_of(tmp_path, text)
    assert "${ROOT}/more.yaml cannot be read" in include and "the name '${S}'... is longer" in name
