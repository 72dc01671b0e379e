"""A result is reused only while all that a user's code read to make it is unchanged."""

import json
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch
from safetensors.numpy import load_file, save_file

import pipeline
from pipeline.scheduler.execution import execute
from pipeline.scheduler.usercode import beside, importing
from tests.support.fleet import Fleet, ran
from tests.support.reading import HEAD, ROWS, number_validated_on, reasons, with_data, write

pytestmark = pytest.mark.usefixtures("in_process")


def save_number(place, number):
    """In each form that a reader below takes."""
    write(place / "n.txt", number)
    write(place / "settings.py", f"N = {number}")
    pyarrow.parquet.write_table(pyarrow.table({"n": [number]}), place / "n.parquet")
    save_file({"n": np.array([number])}, place / "n.weights")
    write(place / "where", place / "n.weigh")
    (place / "parts/a").mkdir(parents=True, exist_ok=True)
    shutil.copy(place / "n.parquet", place / "parts/a/0.parquet")
    soundfile.write(place / "n.wav", np.zeros(number), 8000)


PARQUET = "import pyarrow.parquet\nreturn pyarrow.parquet.read_table({})['n'][0].as_py()"
TENSORS = "from safetensors.numpy import load_file\nreturn load_file({})['n'][0]"
# Each: the code, where its number is (beside the code, or far from it), its argument, and what a plan names.
READERS = {
    "a file": ("return open('FAR/n.txt').read()", "far", None, "n.txt"),
    "a relative path": ("return open('far/n.txt').read()", "far", None, "far/n.txt"),
    "a thread": (
        "return ThreadPoolExecutor().submit(np.loadtxt, 'FAR/n.txt').result()",
        "far",
        None,
        "n.txt",
    ),
    "a native file in args": (TENSORS.format("place"), "far", "FAR/n.weights", "args.place"),
    "a native folder in args": (TENSORS.format("f'{place}/n.weights'"), "far", "FAR", "args.place"),
    "a native file in the code": (PARQUET.format("'FAR/n.parquet'"), "far", None, "n.parquet"),
    "a native path it builds": (
        PARQUET.format("os.path.join('FAR', 'n.par' + 'quet'[:9])"),
        "far",
        None,
        "n.parquet",
    ),
    "a native path from a file": (
        TENSORS.format("open('FAR/where').read() + 'ts'"),
        "far",
        None,
        "n.weights",
    ),
    "a folder of tables": (PARQUET.format("'FAR' + '/parts'[:9]"), "far", None, "far/parts"),
    "a folder of tables beside": (PARQUET.format("HERE / 'sub/parts'"), "fleet/sub", None, "sub/parts"),
    "a sound": (
        "import soundfile\nreturn len(soundfile.read('{}/n.wav'.format('FAR'))[0])",
        "far",
        None,
        "n.wav",
    ),
    "a folder added to sys.path": (
        "sys.path.insert(0, 'FAR')\nimport settings\nreturn settings.N",
        "far",
        None,
        "settings.py",
    ),
    "beside": ("return (HERE / 'sub/n.txt').read_text()", "fleet/sub", None, "sub/n.txt"),
    "above": ("return (HERE.resolve().parent / 'far/n.txt').read_text()", "far", None, "far/n.txt"),
    "native beside": (TENSORS.format("HERE / 'sub' / 'n.weights'"), "fleet/sub", None, "n.weights"),
    "beside, by an argument": (
        TENSORS.format("f'{HERE}/{place}'"),
        "fleet/sub",
        "sub/n.weights",
        "args.place",
    ),
    "a listing beside": (TENSORS.format("next(HERE.glob('sub/*.weights'))"), "fleet/sub", None, "sub"),
    "a computed import": (
        "return importlib.import_module(place).N",
        "fleet/sub",
        "sub.settings",
        "settings.py",
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_changed_file_gives_new_samples(fleet, tmp_path, monkeypatch, reader):
    body, place, argument, named = READERS[reader]
    far = str(tmp_path / "far")
    monkeypatch.chdir(tmp_path)
    with_data(fleet, body.replace("FAR", far), place=argument and argument.replace("FAR", far))
    save_number(tmp_path / place, 2)
    first = fleet.run()
    assert first.ok and number_validated_on(fleet) == 2
    save_number(tmp_path / place, 2)
    assert not ran(fleet.run())

    save_number(tmp_path / place, 30)
    assert named in reasons(fleet, "samples")
    second = fleet.run()
    assert second.ok and number_validated_on(fleet) == 30
    assert second.variants[0].inputs["data"] != first.variants[0].inputs["data"]


def test_a_file_that_appears_and_a_link_that_moves_are_noticed(fleet, tmp_path):
    body = f"""
extra = glob.glob('{tmp_path}/parts/*')
base = (pathlib.Path('{tmp_path}/latest').resolve() / 'n.txt').read_text()
return int(base) + len(extra) + 10 * os.path.exists('{tmp_path}/flag') + 100 * (HERE / 'flag').exists()"""
    with_data(fleet, body)
    write(tmp_path / "v1/n.txt", 1)
    write(tmp_path / "v2/n.txt", 5)
    (tmp_path / "latest").symlink_to("v1")
    assert fleet.run().ok and number_validated_on(fleet) == 1
    for file, number in [("parts/a", 2), ("parts/b", 3), ("flag", 13), ("fleet/flag", 113)]:
        write(tmp_path / file, "")
        assert fleet.run().ok and number_validated_on(fleet) == number
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("v2")
    assert fleet.run().ok and number_validated_on(fleet) == 117


def test_a_variable_is_kept_only_as_a_digest(fleet, monkeypatch):
    with_data(fleet, "os.environ.setdefault('FLEET_WORD', 'ab')\nreturn len(os.getenv('FLEET_WORD'))")
    assert fleet.run().ok and number_validated_on(fleet) == 2 and not ran(fleet.run())
    monkeypatch.setenv("FLEET_WORD", "correct-horse")
    monkeypatch.setenv("FLEET_UNREAD", "1")
    assert reasons(fleet, "samples") == "variable FLEET_WORD changed"
    assert fleet.run().ok and number_validated_on(fleet) == 13
    assert not any(b"correct-horse" in file.read_bytes() for file in fleet.out.rglob("*") if file.is_file())


def test_what_the_code_writes_and_what_libraries_read_cause_no_work(fleet, tmp_path):
    body = """
import platform, torch
with open(place, 'a') as log:
    print(platform.processor(), open('/proc/uptime').read(), os.getenv('OMP_NUM_THREADS'), file=log)
with tempfile.TemporaryDirectory() as folder:
    torch.save(torch.tensor(3), f'{folder}/n.pt')
    return torch.load(f'{folder}/n.pt')"""
    write(tmp_path / "log", "")
    with_data(fleet, body, place=str(tmp_path / "log"))
    assert fleet.run().ok and number_validated_on(fleet) == 3
    assert not fleet.plan().to_run and not ran(fleet.run())


@pytest.mark.parametrize(
    "found", ["HERE.rglob('n.txt')", "glob.glob('**/n.txt', recursive=True)", "[place + '/sub/n.txt']"]
)
def test_the_output_is_no_part_of_the_folder_that_holds_it(fleet, monkeypatch, found):
    monkeypatch.chdir(fleet.folder)
    with_data(fleet, f"return sum(int(open(file).read()) for file in {found})", place=".")
    for number in (2, 3):
        write(fleet.folder / "sub/n.txt", number)
        assert fleet.run().ok and not fleet.plan().to_run
        assert number_validated_on(fleet) == number


@pytest.mark.parametrize("year", ["time.strftime('%Y')", "datetime.date.today().year"])
def test_a_folder_that_is_chosen_by_the_date_is_read_every_time(fleet, tmp_path, year):
    save_number(tmp_path / "2000", 2)
    folder = f'f"{tmp_path}/{{min(int({year}), 2000)}}/parts"'
    with_data(fleet, "import datetime, time\n" + PARQUET.format(folder))
    assert fleet.run().ok and "by the date" in reasons(fleet, "samples")


def test_a_progress_bar_causes_no_work(fleet, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "tqdm"]:
        monkeypatch.delitem(sys.modules, name)  # it goes through the environment as it is imported
    with_data(fleet, "from tqdm import tqdm\nreturn sum(tqdm([1, 2]))")
    assert fleet.run().ok and not fleet.plan().to_run


def test_equal_code_in_two_folders_reads_its_own_files_and_may_be_moved(fleet, tmp_path):
    for name, number in [("a", 2), ("b", 3)]:
        with_data(fleet, "return (HERE / 'n.txt').read_text()", name, f"{name}/data.py")
        write(fleet.folder / name / "n.txt", number)
    assert fleet.run().ok and [number_validated_on(fleet, name) for name in "ab"] == [2, 3]
    moved = Fleet(shutil.copytree(fleet.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("out")))
    moved.zoo, moved.models = fleet.zoo, fleet.models
    write(moved.folder / "b/n.txt", 4)
    report = moved.run()
    assert [row.model for row in report.stages if (row.stage, row.outcome) == ("samples", "ran")] == ["b"]
    assert [number_validated_on(fleet, name) for name in "ab"] == [2, 4]


@pytest.fixture
def server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{serving.server_port}"
        serving.shutdown()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return sqlite3.connect('TMP/n.db').execute('select n from t').fetchone()[0]", "reads a database"),
        ("return urllib.request.urlopen('SERVER/n.txt').read()", "uses the network"),
        ("return subprocess.check_output(['cat', 'TMP/n.txt'])", "starts a process"),
        (
            "import pyarrow.fs\nurl = 's3://a/b'\nreturn open('TMP/n.txt').read()",
            "URL",
        ),
        ("return dict(os.environ)['FLEET_NUMBER']", "reads the whole environment"),
    ],
)
def test_what_cannot_be_seen_runs_every_time_and_an_equal_result_stops_there(
    fleet, tmp_path, server, monkeypatch, body, cause
):
    def store(number):
        write(tmp_path / "n.txt", number)
        monkeypatch.setenv("FLEET_NUMBER", str(number))
        with closing(sqlite3.connect(tmp_path / "n.db")) as database:
            database.executescript(f"drop table if exists t; create table t as select {number} as n")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("net", "twin"):
        with_data(fleet, body.replace("TMP", str(tmp_path)).replace("SERVER", server), name)
    store(2)
    first, second = fleet.run(), fleet.run()
    assert first.ok and ran(second) == {"samples": 1} and second.variants == first.variants
    assert cause in reasons(fleet, "samples")
    store(3)
    third = fleet.run()
    assert number_validated_on(fleet) == number_validated_on(fleet, "twin") == 3
    assert third.variants[0].inputs["data"] != first.variants[0].inputs["data"]


def test_a_private_package_counts_with_what_it_imports_and_reads(fleet, tmp_path, monkeypatch, in_process):
    in_process.before = lambda job: importing.unload({"acme_loader", "acme_units"})  # as in a new child
    site = tmp_path / "site-packages"
    write(site / "acme_loader/__init__.py", f"import acme_units\nN = int(open('{tmp_path}/n.txt').read())")
    monkeypatch.syspath_prepend(site)
    for name in "ab":
        with_data(fleet, "import acme_loader as a\nreturn a.N * a.acme_units.N", name, place=name)
    write(tmp_path / "n.txt", 2)
    for file, text, number, named in [
        (site / "acme_units.py", "N = 1", 2, "new"),
        (site / "acme_units.py", "N = 10", 20, "package acme_units changed"),
        (tmp_path / "n.txt", 3, 30, "n.txt changed"),
    ]:
        write(file, text)
        assert named in reasons(fleet, "samples")
        assert fleet.run().ok and [number_validated_on(fleet, name) for name in "ab"] == [number, number]
        assert not ran(fleet.run())


def test_a_file_too_large_to_send_is_linked_on_the_driver_and_refused_on_a_cluster(fleet, monkeypatch):
    monkeypatch.setattr(beside, "_MOST_BYTES", 1)
    with_data(fleet, "try:\n    return (HERE / 'n.txt').read_text()\nexcept Exception:\n    return 1")
    write(fleet.folder / "n.txt", 20)
    assert fleet.run().ok and number_validated_on(fleet) == 20
    monkeypatch.setattr("tests.support.fleet.execute", partial(execute, ask=beside.answer))
    error = fleet.run(force=True).variants[0].error
    assert f"{fleet.folder}/n.txt cannot be sent" in error and "`args`" in error


def test_a_metric_is_measured_again(fleet):
    write(
        fleet.folder / "gate.py",
        HEAD + "def metric(outputs, reference):\n    return np.loadtxt(HERE / 'n.txt')",
    )
    fleet.onnx_model("net", tolerance={"fp32": {"metric": {"function": "gate.py:metric", "max": 5}}})
    write(fleet.folder / "n.txt", 1)
    assert fleet.run().ok and not ran(fleet.run())
    write(fleet.folder / "n.txt", 9)
    assert fleet.run().variants[0].status == "rejected"


SCALED = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 16)
        self.register_buffer("scale", torch.tensor(float(SCALE)), persistent=False)

    def forward(self, x):
        return self.head(self.hidden(x)) * self.scale + float(os.environ.get("FLEET_SHIFT", 0))
"""


def assert_serves(fleet, name, scale, shift):
    saved = load_file(fleet.folder / f"{name}.safetensors")
    hidden = ROWS[:4] @ saved["hidden.weight"].T + saved["hidden.bias"]
    expected = (hidden @ saved["head.weight"].T + saved["head.bias"]) * scale + shift
    assert np.allclose(served(fleet, name), expected, atol=1e-3)


def served(fleet, name):
    with pipeline.load(str(fleet.out / "models" / name / "cpu/fp32")) as release:
        (output,) = release({"x": ROWS[:4]}).values()
    return output


def test_fine_tunes_follow_what_their_factory_and_forward_read_and_still_share_one_export(fleet, monkeypatch):
    write(fleet.folder / "nets.py", HEAD + SCALED.replace("SCALE", "(HERE / 'n.txt').read_text()"))
    write(fleet.folder / "n.txt", 2)
    fleet.torch_model("a"), fleet.torch_model("b", seed=1)
    before = fleet.run()
    for change, scale, shift in [
        (lambda: write(fleet.folder / "n.txt", 3), 3, 0),
        (lambda: monkeypatch.setenv("FLEET_SHIFT", "5"), 3, 5),
    ]:
        assert not ran(fleet.run())
        change()
        report = fleet.run()
        assert (ran(report)["export"], ran(report)["bind"]) == (1, 2)
        assert report.variants[0].inputs["code"] != before.variants[0].inputs["code"]
        for name in "ab":
            assert_serves(fleet, name, scale, shift)
        before = report


def test_a_factory_that_asks_a_program_keeps_its_release_until_the_answer_changes(fleet, tmp_path):
    asking = f"subprocess.check_output(['cat', '{tmp_path}/n.txt'])"
    write(fleet.folder / "nets.py", HEAD + SCALED.replace("SCALE", asking))
    write(tmp_path / "n.txt", 2)
    fleet.torch_model("a")
    first, second = fleet.run(), fleet.run()
    assert set(ran(second)) == {"export", "bind", "reference"} and second.variants == first.variants
    write(tmp_path / "n.txt", 3)
    assert fleet.run().variants[0].inputs["code"] != first.variants[0].inputs["code"]
    assert_serves(fleet, "a", 3, 0)


def test_a_pickled_module_follows_its_class(fleet, tmp_path, monkeypatch):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return x * {}"
    write(tmp_path / "lib/pickled_net.py", source.format(2))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    torch.save(__import__("pickled_net").Net(), fleet.folder / "whole.pt")
    del sys.modules["pickled_net"]
    model = fleet.torch_model("a", trust_pickle=True)
    model["source"] = "whole.pt"
    del model["architecture"]
    assert fleet.run().ok and not ran(fleet.run())
    write(tmp_path / "lib/pickled_net.py", source.format(30))
    assert fleet.run().ok and np.allclose(served(fleet, "a"), ROWS[:4] * 30)


REMOTE = """
import os, torch, transformers
SCALE = float(os.environ["FLEET_SCALE"])

class Config(transformers.PreTrainedConfig):
    model_type = "scaled"

class Scaled(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(32))
        self.post_init()

    def forward(self, x):
        return x * self.gain * SCALE
"""


def test_a_hub_models_own_code_is_watched_too(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "scaled.Config", "AutoModel": "scaled.Scaled"}
    write(fleet.folder / "hub/scaled.py", REMOTE)
    write(fleet.folder / "hub/config.json", json.dumps({"model_type": "scaled", "auto_map": classes}))
    save_file({"gain": np.ones(32, "float32")}, fleet.folder / "hub/model.safetensors")
    model = fleet.torch_model("a", trust_remote_code=True)
    model["source"] = "hub"
    del model["architecture"]
    for scale in (2, 3):
        monkeypatch.setenv("FLEET_SCALE", str(scale))
        assert [row.error for row in fleet.run().variants] == [None]
        assert np.allclose(served(fleet, "a"), ROWS[:4] * scale) and not fleet.plan().to_run
