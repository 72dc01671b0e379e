"""From flags and arguments to a zoo, and from a zoo's keys back to flags."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.core.backends import Traits
from pipeline.core.errors import UsageError
from pipeline.zoo.one_model.request import Request, name_of, zoo_file
from pipeline.zoo.one_model.rewording import in_arguments, in_flags
from pipeline.zoo.reader import read_text
from tests.support.reports import command


@pytest.fixture
def zoo_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("net.pt", "net.py", "x.npz"):
        (tmp_path / name).touch()

    def printed(flags, source="net.pt"):
        text = command("convert", source, *shlex.split(flags), "--dry-run").stdout
        (tmp_path / "zoo.yaml").write_text(text)
        assert not (tmp_path / "out").exists()
        return pipeline.load_zoo("zoo.yaml")

    return printed


def test_every_flag_reaches_its_key(zoo_of, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    zoo = zoo_of(
        "--target CPU,l4 --target 8.6 --backend rtx --precision fp16 --precision 'INT8, int4' --output there "
        "--name 007 --architecture net.py:Net --arg width=32 --arg 'sizes=[1, 2]' --arg 'text=\"32\"' "
        "--arg 'token=${TOKEN}' --input ids=int64:batch,tokens --input 'x.user=[batch, 4]' "
        "--dim tokens=1,8,16 --dim batch=4 --trust-pickle "
        "--data x.npz --validation-data net.py:holdout --columns a,b --labels y --metric f1 "
        "--max-drop 0.02 --set tolerance.int8.min_cosine=0.9 --set 'data.labels.classes=[a, b]'"
    )
    (model,) = zoo.models
    assert {name: (target.backend, target.gpu) for name, target in zoo.targets.items()} == {
        "cpu": ("onnxruntime", None),
        "l4": ("tensorrt-rtx", "L4"),
        "sm86": ("tensorrt-rtx", "sm86"),
    }
    assert (model.name, zoo.output) == ("007", str(tmp_path / "there"))
    assert model.precisions == ("fp16", "int8", "int4")
    assert model.architecture.args == {"width": 32, "sizes": [1, 2], "text": "32", "token": "hunter2"}
    assert "hunter2" not in (tmp_path / "zoo.yaml").read_text()
    assert {name: (spec.dtype, spec.shape) for name, spec in model.inputs.items()} == {
        "ids": ("int64", ("batch", "tokens")),
        "x.user": ("float32", ("batch", 4)),
    }
    assert (model.dims[0]["tokens"].opt, model.dims[0]["batch"].min) == (8, 4)
    assert model.data.calibration == str(tmp_path / "x.npz")
    assert model.data.validation.factory == f"{tmp_path}/net.py:holdout"
    assert model.data.columns == model.data.labels.classes == ("a", "b")
    assert (model.data.labels.column, model.quality.metric, model.quality.max_drop) == (("y",), "f1", 0.02)
    assert model.trust_pickle and not model.trust_remote_code and model.tolerance["int8"].min_cosine == 0.9


@pytest.mark.parametrize(
    ("installed", "backend"), [({"tensorrt", "tensorrt-rtx"}, "tensorrt"), ({"tensorrt-rtx"}, "tensorrt-rtx")]
)
def test_a_gpu_gets_the_tensorrt_that_is_installed(zoo_of, monkeypatch, installed, backend):
    monkeypatch.setattr(Traits, "installed_version", lambda self: "1" if self.name in installed else None)
    assert zoo_of("--target 'NVIDIA GeForce RTX 4090'").targets["rtx-4090"].backend == backend
    monkeypatch.setattr(Traits, "installed_version", lambda self: None)
    with pytest.raises(UsageError, match=r"convert-fleet\[tensorrt\].*convert-fleet\[rtx\]"):
        zoo_of("--target L4")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision int9", "`--precision`: 'int9' is not known. Did you mean"),
        ("--target cuda", "`--target` has 'cuda', which is neither cpu nor a known GPU"),
        ("--target L4 --backend vulkan", "`--backend` is 'vulkan'"),
        ("--backend tensorrt", "`--backend` is for a GPU, and `--target` names none"),
        ("--data nope.npz", "nope.npz does not exist. Correct `--data`."),
        ("--architecture nope.py:Net", "Correct `--architecture`."),
        ("--architecture Net", "`--architecture`: 'Net' names no callable"),
        ("--arg width=2", "`--architecture` is missing. Give it."),
        ("--input x=batch,n", "the axis 'n' has no range. Add `--dim 'n={min: 1, opt: 8, max: 32}'`."),
        ("--input x=batch,4 --dim batch=9,2,1", "`--dim batch`: min (9) is above max (1)"),
        ("--input x", "--input takes a name and a value"),
        ("--set 'outputs=[a'", "The value of --set outputs is not valid YAML"),
        ("--set tsak=generate", "unknown key 'tsak'. Did you mean 'task'?"),
        ("--precision int8 --set precisions=fp16", "`--precision` is given twice"),
        ("--max-drop -1 --labels y --data x.npz", "`--max-drop` is -1.0, which is out of range"),
        ("--name a/b", "cannot be a folder of the output"),
        ("--output ''", "`--output`: the path is empty"),
        ("--data .", "overlaps"),
    ],
)
def test_a_mistake_is_told_in_flags(zoo_of, flags, message):
    with pytest.raises(UsageError) as raised:
        zoo_of(flags)
    assert message in str(raised.value)
    assert not re.search(r"zoo|<convert>", str(raised.value))


@pytest.mark.parametrize(("source", "message"), [("timm/resnet18", "hf://owner/name"), ("*.pt", "one model")])
def test_a_source_that_is_not_one_model_is_refused(zoo_of, source, message):
    with pytest.raises(UsageError, match=message):
        zoo_of("", source)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("hf://timm/resnet18.a1_in1k@main", "resnet18.a1_in1k"),
        ("s3://ml/ranker/output-3/model.tar.gz", "output-3"),
        ("/runs/ranker/checkpoints/best.ckpt", "ranker"),
        ("/runs/sentiment/checkpoint-500/", "sentiment"),
        ("/runs/My Net (v2).onnx", "My-Net-v2"),
        ("/model.pt", "model"),
    ],
)
def test_a_model_is_named_after_its_source(source, name):
    assert name_of(source) == name


_AWKWARD = ["", "~", "null", "no", "true", "007", "1e3", ".5e3", "${HOME}", "$${", "a: b", "# c", "<<", "*a"]
_TEXTS = st.sampled_from(_AWKWARD) | st.text(max_size=8)
_VALUES = st.recursive(
    _TEXTS | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=80)
@given(_VALUES)
def test_a_value_reads_back_from_the_zoo_as_it_was_given(value):
    architecture = {"factory": "net.py:Net", "args": {"it": value}}
    request = Request(
        source="a",
        name="a",
        output="out",
        targets=["cpu"],
        backend=None,
        settings=[(("architecture",), architecture)],
    )
    (model,) = read_text(request.as_zoo(), zoo_file(), list).models
    assert model.architecture.args == {"it": value}
    assert type(model.architecture.args["it"]) is type(value)


@pytest.mark.parametrize(
    ("key", "flag", "argument"),
    [
        ("`architecture:`", "`--architecture`", "`architecture`"),
        ("`args`", "`--arg`", "`architecture['args']`"),
        ("`trust_pickle: true`", "`--trust-pickle`", "`trust_pickle=True`"),
        ("`submodule: encoder`", "`--set submodule=encoder`", "`submodule='encoder'`"),
        ("`data: {calibration: ...}`", "`--data ...`", "`data=...`"),
        ("data: {columns: [a, b]}", "`--columns a,b`", "`columns=['a', 'b']`"),
        ("`precisions: [int8]`", "`--precision int8`", "`precision=['int8']`"),
        ("`dims: {a: 5, b: 9}`", "`--dim a=5` `--dim b=9`", "`dims={'a': 5}` `dims={'b': 9}`"),
        ("`quality.max_drop`", "`--max-drop`", "`max_drop`"),
        ("keep_float in the zoo", "`--set keep_float`", "`keep_float`"),
        ("`x.view(-1)`, `sequence_lens`", "`x.view(-1)`, `sequence_lens`", "`x.view(-1)`, `sequence_lens`"),
    ],
)
def test_a_key_in_a_message_becomes_a_flag_or_an_argument(key, flag, argument):
    assert (in_flags(f"Try {key}."), in_arguments(f"Try {key}.")) == (f"Try {flag}.", f"Try {argument}.")
