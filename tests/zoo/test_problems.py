import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.api import load_zoo
from pipeline.core.errors import ZooError
from pipeline.zoo.names import name_problem
from pipeline.zoo.schema import Model, Target
from pipeline.zoo.text import parsing
from tests.support.zoos import HEAD, problems_of, write_zoo, zoo_text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precision: fp16", "unknown key 'precision'. Did you mean 'precisions'?"),
        ("tolerance: {int8: {min_cosin: 1}}", "in tolerance.int8. Did you mean 'min_cosine'?"),
        ("dims: {n: {min: 1, opt: 2, maks: 3, max: 3}}", "unknown key 'maks' in dims.n."),
        ("data: {validation: {factroy: 'a:b'}}", "Did you mean 'factory'?"),
        ("inherited_dims: [n]", "unknown key 'inherited_dims'"),
        ("source: other.pt", "the key 'source' is already on line 6. Keep one of them."),
        ("targets: [cpus]", "unknown target 'cpus'. Did you mean 'cpu'?"),
        ("targets: []", "targets is empty"),
        ("precisions: [fp61]", "precisions: 'fp61' is not known."),
        ("dims: {n: {min: 9, opt: 2, max: 3}}", "dims.n: min (9) is above max (3)."),
        ("dims: {n: [1, 8, 1e9]}", "dims.n: max (1,000,000,000) is above 100,000,000"),
        ("dims: {n: {min: 1, max: 3}}", "dims.n.opt is missing"),
        ("dims: {n: [0, 1, 2]}", "Give a value of at least 1."),
        ("inputs: {x: [batch, n]}", "the axis 'n' has no range. Add dims:"),
        ("inputs: {x: [-1, 3]}", "-1 is neither a size above 0 nor a name"),
        ("inputs: {x: [past + 0]}", "or write a sum"),
        ("inputs: {x: [past +]}", "or write a sum"),
        ("tolerance: {min_cosine: 0.9}", "tolerance has limits for each precision"),
        ("tolerance: {fp16: ~, half: ~}", "'half' and 'fp16' are one precision"),
        ("tolerance: {fp32: {min_cosine: 99}}", "Give a value of at most 1"),
        ("tolerance: {fp32: {max_relative_error: .nan}}", "must be a number"),
        ("tolerance: {fp32: {max_relative_error: nan}}", "must be a number"),
        ("tolerance: {fp32: {metric: {function: 'a:b'}}}", "a metric with no bound could never fail"),
        ("calibration: {samples: true}", "calibration.samples must be a whole number, and is 'true'"),
        ("calibration: 512", "calibration must be a mapping"),
        ("timeout: soon", "'soon' is not a duration"),
        ("resources: {memory: '1,5GB'}", "memory must be a size, and is '1,5GB'"),
        ("resources: {memory: 1GB 512MB}", "must be a size"),
        ("resources: {memory: 8 gigs}", "must be a size"),
        ("resources: {memory: 0GB}", "Give a value above 0"),
        ("architecture: nets.py", "names no callable. Write file.py:callable"),
        ("data: gs://bucket/key", "starts with gs://"),
        ("preprocess: {image_size: [1, 2, 3]}", "takes two values"),
        ("preprocess: {image_size: 8, sample_rate: 8}", "mixes kinds of data"),
        ("skip_passes: [fold_constant]", "Did you mean 'fold_constants'?"),
        ("key: !!python/name:os.system x", "is not supported"),
        ("key: [a", "this is not valid YAML"),
        ("data: {calibration: ${HOME}/x}", "Put quotes around"),
        ("data: *.npz", "put quotes around a value that starts with *"),
        ("key:\xa0x", "Replace the no-break space"),
        ("key:\t- x", "Use spaces, not tabs"),
    ],
)
def test_a_problem_has_its_line_and_remedy(tmp_path, line, message):
    (problem,) = problems_of(tmp_path, zoo_text(line).rstrip())
    assert problem.startswith("zoo.yaml:7: ")
    assert message in problem


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("{backend: tensorrt}", "Add gpu:"),
        ("{backend: tensorrt-rtx, gpu: Z9}", "the compute capability of Z9 is not known"),
        ("{backend: onnxruntime, gpu: L4}", "Remove gpu:"),
        ("{backend: tensort, gpu: L4}", "Did you mean 'tensorrt'?"),
        ("", "targets.bad must be a mapping"),
    ],
)
def test_target_problems(tmp_path, target, message):
    (problem,) = problems_of(tmp_path, zoo_text(head=f"{HEAD}  bad: {target}\n"))
    assert problem.startswith("zoo.yaml:4: ")
    assert message in problem


def test_all_problems_come_at_once_and_once_each(tmp_path):
    text = """
        ouput: out
        targets: {cpu: {backend: onnxruntime, wait: never}}
        defaults: {timeout: -1}
        models:
          - {name: a, source: a.pt, targets: gpu}
          - {name: a, sorce: b.pt}
          - {name: ../c, source: c.pt}
          - just text
    """
    lines = [int(problem.split(":")[1]) for problem in problems_of(tmp_path, text)]
    assert lines == [1, 1, 2, 3, 5, 6, 6, 7, 8]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("m", "runs/*.pt", "Write m-{match}"),
        ("m-{match}", "m.pt", "no *"),
        ("{match}", "hf://a/*", "hub source"),
    ],
)
def test_a_star_and_its_match_go_together(tmp_path, name, source, message):
    (problem,) = problems_of(tmp_path, f"{HEAD}models: [{{name: '{name}', source: '{source}'}}]")
    assert message in problem


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "/x", "a/b", "a\\b", "a\n", "a\0", "a.", "-rf", "x" * 129]
)
def test_a_name_cannot_lead_outside_the_output(tmp_path, name):
    assert name_problem(name)
    for text in (f"{HEAD}models: [{{name: NAME, source: m.pt}}]", zoo_text(head=f"{HEAD}  NAME: vulkan\n")):
        assert "the name" in problems_of(tmp_path, text.replace("NAME", json.dumps(name)))[0]


@pytest.mark.parametrize(
    "line",
    [
        "buckets: {b: {endpoint: 'http://user:hunter2@host'}}",
        "notify: {prometheus: 's3://key:hunter2/x@bucket/m.prom'}",
        "notify: {webhook: hooks.example.com/hunter2}",
        "notify: https://hooks.example.com/hunter2",
        "notify: {webhook: 'https://hooks.example.com/hunter2' x}",
        "defaults: {architecture: {factory: 'nets:make', args: token=hunter2}}",
    ],
)
def test_a_problem_never_quotes_a_secret(tmp_path, line):
    (problem,) = problems_of(tmp_path, zoo_text(head=f"{HEAD}{line}\n"))
    assert "hunter2" not in problem


_ALIAS_BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
_HEAVY_DEFAULTS = (
    f"{HEAD}x-a: &a [{'x, ' * 300}]\ndefaults: {{logits: [{'*a, ' * 300}]}}\nmodels: [{'{}, ' * 60}]"
)
_ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("#" * (parsing.MAX_FILE_BYTES + 1), "larger than 2 MiB", id="size"),
        pytest.param("a: " + "[" * 100_000, "nest over 32 deep", id="depth"),
        pytest.param(_ALIAS_BOMB, "with its aliases expanded", id="alias expansion"),
        pytest.param(_ALIAS_TOWER, "nest over 32 deep", id="depth by aliases"),
        pytest.param(f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 2000}]", "aliases expanded", id="long aliases"),
        pytest.param(_HEAVY_DEFAULTS, "the models inherit over", id="defaults"),
        pytest.param("a: &a [*a]", "keep an alias out of its own anchor", id="cycle"),
        pytest.param("# nothing\n", "the file is empty", id="empty"),
        pytest.param("a: 1\n---\nb: 2\n", "a second YAML document", id="two documents"),
        pytest.param("a: \0", "U+0000", id="binary"),
    ],
)
def test_a_file_that_cannot_be_read(tmp_path, text, message):
    (problem,) = problems_of(tmp_path, text)
    assert message in problem


def test_the_last_included_file_counts_towards_the_limit(tmp_path, monkeypatch):
    text = zoo_text() + "include: part.yaml\n"
    size = (tmp_path / "part.yaml").write_text("models: []\n") + len(text)
    monkeypatch.setattr("pipeline.zoo.includes.MAX_TOTAL_BYTES", size)
    assert load_zoo(write_zoo(tmp_path, text)).models
    monkeypatch.setattr("pipeline.zoo.includes.MAX_TOTAL_BYTES", size - 1)
    (problem,) = problems_of(tmp_path, text)
    assert "the zoo's files hold over" in problem


def test_only_so_many_problems_are_listed(tmp_path):
    found = problems_of(tmp_path, "".join(f"key{number}: 1\n" for number in range(500)))
    assert (len(found), found[-1]) == (101, "There are more problems than these.")


def test_a_missing_file_and_an_unknown_encoding(tmp_path):
    with pytest.raises(ZooError, match=r"zoo\.yaml: the zoo cannot be read: No such file"):
        load_zoo(tmp_path / "zoo.yaml")
    with pytest.raises(ZooError, match=r"Give the YAML file in it, such as .*zoo\.yaml"):
        load_zoo(tmp_path)
    (tmp_path / "zoo.yaml").write_bytes(zoo_text("data: été").encode("cp1252"))
    with pytest.raises(ZooError, match=r"zoo\.yaml:7: .* Save the file as UTF-8"):
        load_zoo(tmp_path / "zoo.yaml")


_KEYS = st.sampled_from(["int8", "min", "factory", "args", "shape", "calibration", "metric", "x", "<<"])
_VALUES = st.recursive(
    st.sampled_from([None, "", "x", "fp16", "a:b", -1, 0, 3, 1e300, "1e999", True, "${"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=5,
)
_PLACES = [
    *(("model", key) for key in Model.model_fields),
    *(("target", key) for key in Target.model_fields),
    *(("zoo", key) for key in ("version", "output", "targets", "defaults", "models", "include", "notify")),
]


@settings(max_examples=600)
@given(st.sampled_from(_PLACES), _VALUES)
def test_any_value_anywhere_loads_or_is_a_zoo_error(tmp_path_factory, place, value):
    model, target = {"name": "m", "source": "m.pt"}, {"backend": "vulkan"}
    zoo = {"output": "o", "targets": {"t": target}, "models": [model]}
    {"model": model, "target": target, "zoo": zoo}[place[0]][place[1]] = value
    with contextlib.suppress(ZooError):
        assert load_zoo(write_zoo(tmp_path_factory.getbasetemp(), json.dumps(zoo), "any.yaml")).models
