"""`pipeline.convert` of a module and arrays in memory."""

import copy
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline import convert
from pipeline.conversion.checkpoint.live import examples, pickling
from pipeline.core.errors import UsageError
from tests.support.fleet import ran, weights
from tests.support.ray_cluster import REPOSITORY
from tests.support.zoos import printed_zoo


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.ReLU(), nn.Linear(32, 16))


def test_a_module_is_converted_once_for_each_set_of_weights(in_process, tmp_path, capsys):
    module, x = small(), weights(0, 200, 32)
    before = copy.deepcopy(module.state_dict())

    def converted():
        return convert(module, torch.zeros(2, 32), data=x)

    def is_served():
        with pipeline.load("out/models/sequential/cpu/fp32") as model:
            expected = copy.deepcopy(module).eval()(torch.tensor(x[:5])).detach()
            return np.allclose(model({"input": x[:5]})["output"], expected, atol=1e-5)

    assert converted().ok and is_served()
    assert all(layer.training for layer in module.modules())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert not ran(converted())

    module[0].weight.data[0] += 1
    assert not is_served()
    capsys.readouterr()
    assert converted().ok and is_served()
    assert len(list(tmp_path.glob("out/convert/sequential/module-*"))) == 1
    (tmp_path / "zoo.yaml").write_text(printed_zoo(capsys.readouterr().out))
    assert not ran(pipeline.run("zoo.yaml"))


SCRIPT = """
import json, sys, torch
from layers import Gate
from pipeline import convert

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.tags = Gate(), {"a", "b", "c", "d"}
        self.head = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(8, 4))

    def forward(self, features, scale=None):
        return {"scores": self.head(self.gate(features["user"])) + features["item"]}

torch.manual_seed(0)
net, example = Net(), {"user": torch.randn(3, 8), "item": torch.randn(3, 4)}
report = convert(net, (example,), output=sys.argv[1], address=sys.argv[2])
stages = [row.stage for row in report.stages if row.outcome == "ran"]
facts = [report.ok, stages, {k: v.tolist() for k, v in example.items()}, net(example)["scores"].tolist()]
print(json.dumps(facts))
"""
LAYERS = (
    "import torch\nclass Gate(torch.nn.Module):\n    def forward(self, x):\n        return x * x.sigmoid()\n"
)


def test_a_scripts_own_classes_reach_a_cluster_and_a_second_process_does_no_work(
    tmp_path, ray_cluster, minio
):
    output = f"s3://{minio.new_bucket()}/out"
    (tmp_path / "layers.py").write_text(LAYERS)

    def run_script(text, seed):
        (tmp_path / "train.py").write_text(text)
        done = subprocess.run(
            [sys.executable, "train.py", output, ray_cluster.address],
            env={**os.environ, "PYTHONPATH": str(REPOSITORY), "PYTHONHASHSEED": seed},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    ok, stages, example, expected = run_script(SCRIPT, "1")
    assert ok and "export" in stages
    with pipeline.load(f"{output}/models/net/cpu/fp32") as model:
        scores = model({"features": {name: np.float32(rows) for name, rows in example.items()}})["scores"]
    assert np.allclose(scores, expected, atol=1e-5)
    assert run_script(f"# Every line has moved.\n{SCRIPT}", "2")[:2] == [True, []]


CELL = """
import dataclasses, enum, torch
GAIN = 2
class Mode(enum.Enum):
    FAST = 1
def activation(x, slope=0.1):
    return torch.nn.functional.leaky_relu(x, slope)
@dataclasses.dataclass
class Config:
    depth: int = 1
class Block(torch.nn.Linear):
    offset = 3
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.mode = Block(2, 2), Block(2, 2), Mode.FAST
        self.b.weight.data = self.a.weight.data.clone()
        self.mask = torch.ones(2, dtype=torch.bfloat16)
        self.register_buffer("shift", torch.zeros(()), persistent=False)
        self.config, self.edges = Config(), torch.eye(2).to_sparse()
    @torch.no_grad()
    def forward(self, x):
        return activation(self.b(self.a(x))) * GAIN * self.mask + self.shift
torch.manual_seed(0)
net = Net()
"""


def run_cell(text, file="<cell 1>"):
    exec(compile(text, file, "exec"), names := {"__name__": "__main__"})
    return names["net"]


def test_running_a_cell_again_gives_the_same_digest():
    net = run_cell(CELL)
    again = (net, net, copy.deepcopy(net), run_cell(f"\n\n{CELL}", "<cell 2>"))
    assert len(Counter(map(pickling.digest, again))) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GAIN = 2", "GAIN = 3"),
        ("depth: int = 1", "depth: int = 2"),
        ("torch.eye(2)", "torch.eye(2).flip(0)"),
        ("FAST = 1", "FAST = 2"),
        ("slope=0.1", "slope=0.2"),
        ("leaky_relu", "elu"),
        ("offset = 3", "offset = 4"),
        ("+ self.shift", "- self.shift"),
        ("torch.ones", "torch.zeros"),
        ("zeros(())", "ones(())"),
        ("manual_seed(0)", "manual_seed(1)"),
        ("self.b.weight.data = self.a.weight.data.clone()", "self.b.weight = self.a.weight"),
        ("net = Net()", "net = Net(); net.a.register_forward_hook(lambda *given: -given[2])"),
    ],
)
def test_whatever_changes_a_module_changes_its_digest(old, new):
    assert pickling.digest(run_cell(CELL.replace(old, new))) != pickling.digest(run_cell(CELL))


def test_a_librarys_own_hooks_are_saved_with_the_module(tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert, ids = BertModel(BertConfig(vocab_size=9, **sizes)).eval(), torch.tensor([[1, 2, 3]])
    expected = bert(ids, output_hidden_states=True).hidden_states  # for which it adds hooks
    pickling.save(bert, tmp_path / "bert.pt")
    loaded = torch.load(tmp_path / "bert.pt", weights_only=False)
    torch.testing.assert_close(loaded(ids, output_hidden_states=True).hidden_states, expected)


class Forms(nn.Module):
    def forward(self, ids, pair, mask=None, causal=False, **more):
        raise NotImplementedError


def test_an_example_gives_names_types_and_shapes():
    ids, pair = (
        torch.zeros(40, 7, dtype=torch.int64),
        [np.zeros((40, 2), "float32"), torch.ones(3).bfloat16()],
    )
    example = {"ids": ids, "pair": pair, "mask": None, "causal": False, "heat": torch.tensor(1.0)}
    assert examples.described(Forms(), example, {"ids": ["batch", "n"]}, {"n": [1, 7, 9]}) == {
        "inputs": {
            "ids": {"dtype": "int64", "shape": ["batch", "n"]},
            "pair.0": {"dtype": "float32", "shape": ["batch", 2]},
            "pair.1": {"dtype": "float32", "shape": [3]},
            "heat": {"dtype": "float32", "shape": []},
        },
        "dims": {"batch": [1, 8, 40], "n": [1, 7, 9]},
    }


def locked():
    module = small()
    module.lock = threading.Lock()
    return module


X = torch.zeros(2, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convert(small()), "Give `example_inputs`"),
        (lambda: convert(small().state_dict(), X), "Give a torch.nn.Module"),
        (lambda: convert(small(), (X, X)), r"does not fit forward\(input\)"),
        (lambda: convert(Forms(), (X, X, None, True)), "causal is a bool and not a tensor"),
        (lambda: convert(small(), X, inputs={"x": ["batch", 32]}), "the example has input"),
        (lambda: convert(small(), X, data=iter([X])), "'file.py:function'"),
        (lambda: convert(small(), X, precision="int9"), "`precision`: 'int9' is not known"),
        (lambda: convert(small(), X, keep_flaot="0"), "Did you mean 'keep_float'"),
        (lambda: convert(small(), X, metric=len), "'file.py:function'"),
        (lambda: convert(locked(), X), "cannot be pickled.*lock"),
        (lambda: convert("net.pt", X), "is for a live module"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, call, message):
    with pytest.raises(UsageError, match=message):
        call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("holder", "name"), [(nn.ReLU, "forward"), (nn.functional, "relu")])
def test_a_patched_library_is_refused_since_a_worker_would_not_have_the_patch(monkeypatch, holder, name):
    monkeypatch.setattr(holder, name, eval("lambda *given, **_: given[-1].tanh()", {"__name__": "__main__"}))
    with pytest.raises(UsageError, match=f"Your code has replaced .*{name}"):
        convert(small(), X)


SETTINGS = """
import threading, torch
PASSWORD, LOCK = "hunter2-secret", threading.Lock()
GAIN, SHIFT, SLOPE, A_SCALE = 2.0, 3.0, 0.5, 4.0
def leaky(x):
    return torch.nn.functional.leaky_relu(x, ITSELF.SLOPE)
"""
READER = """
import torch, fleet_settings as settings
class Net(torch.nn.Module):
    key = "SHIFT"
    def forward(self, x, kind=None):
        if kind:
            return x * getattr(settings, f"{kind}_SCALE", 1.0)
        return settings.leaky(x) * settings.GAIN + getattr(settings, self.key)
net = Net()
"""


def test_only_the_variables_that_the_code_names_are_copied_from_a_file(tmp_path, monkeypatch):
    settings = ModuleType("fleet_settings")
    vars(settings).update(__file__=str(tmp_path / "fleet_settings.py"), ITSELF=settings)
    exec(SETTINGS, vars(settings))
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    net, x = run_cell(READER), torch.tensor([-4.0, 1.0])

    before = pickling.digest(net)
    settings.PASSWORD = "hunter2-again"
    assert pickling.digest(net) == before
    settings.SLOPE = 0.25
    assert pickling.digest(net) != before

    pickling.save(net, tmp_path / "net.pt")
    assert b"hunter2" not in (tmp_path / "net.pt").read_bytes()
    loaded = torch.load(tmp_path / "net.pt", weights_only=False)
    assert loaded(x).tolist() == [1.0, 5.0]
    with pytest.raises((RuntimeError, TypeError), match=r"LeftOut|A_SCALE"):
        loaded(x, "A")
