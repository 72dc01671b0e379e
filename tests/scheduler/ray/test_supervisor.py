"""One worker's children, which are real processes, with no Ray around them."""

import psutil
import pytest

from pipeline.scheduler.node_cache import FOLDER_VARIABLE
from pipeline.scheduler.ray.child import Request, versions_in_key
from pipeline.scheduler.ray.supervisor import Supervisor, kill_tree
from pipeline.scheduler.usercode import beside, traces
from pipeline.scheduler.workspace import Workspace
from tests.support.fleet import statuses
from tests.support.reading import number_validated_on, with_data, write


@pytest.fixture
def server(in_process, fleet, tmp_path, monkeypatch):
    """Has one worker run all of `fleet`'s stages, and gives a function that finds its fork server."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "node"))
    monkeypatch.setenv("FLEET_PHRASE", "correct-horse")
    before = set(psutil.Process().children())
    supervisor = Supervisor(1, beside.answer, uses_gpu=False)

    async def execute(job, on_start):
        request = Request(job.stage, job.key, versions_in_key(job.stage), str(fleet.out), {}, None)
        return supervisor.run(request, job.timeout, 2**40)

    monkeypatch.setattr(in_process, "execute", execute)
    yield lambda: next(iter(set(psutil.Process().children()) - before))
    for process in set(psutil.Process().children()) - before:
        kill_tree(process)


@pytest.mark.slow
def test_each_function_of_a_users_starts_clean_and_draws_its_own_numbers(server, fleet, tmp_path):
    body = f"""
import builtins, random, onnx
with open('{tmp_path}/draws', 'a') as draws:
    print(random.random(), np.random.rand(), file=draws)
builtins.calls = onnx.calls = getattr(builtins, 'calls', 1) + getattr(onnx, 'calls', 1)
return onnx.calls"""
    for name in "abc":
        with_data(fleet, body, name, place=name)
    assert fleet.run().ok and [number_validated_on(fleet, name) for name in "abc"] == [2, 2, 2]
    assert len(set((tmp_path / "draws").read_text().split())) == 6
    assert any("/onnx/" in part.path for part in server().memory_maps())


@pytest.mark.slow
def test_our_own_stages_share_a_child_and_a_dead_server_is_replaced(server, fleet):
    children = []
    for seed in range(2):
        fleet.onnx_model("net", seed)
        assert fleet.run().ok
        children += server().children()
    assert children[0] == children[1]
    psutil.wait_procs(kill_tree(server())[:1])
    fleet.onnx_model("net", 2)
    assert fleet.run().ok


def test_a_crash_fails_one_model_and_its_log_hides_what_the_code_read(server, fleet):
    with_data(fleet, "import ctypes\nprint('said', os.environ['FLEET_PHRASE'])\nctypes.string_at(0)", "crash")
    fleet.troubled_model("exit", "hard_exit")
    fleet.onnx_model("innocent")
    report = fleet.run()
    crash, exit_, _ = (row.error for row in report.variants)
    assert "crashed with SIGSEGV" in crash and "exited with status 3" in exit_
    log = (fleet.out / crash.rpartition("Log: ")[2]).read_text()
    assert "said <FLEET_PHRASE>" in log and "in number" in log
    assert statuses(report)["innocent/cpu/fp32"] == "validated"


@pytest.mark.parametrize(("name", "is_code"), [("model.onnx", False), ("plugins/libnms.so.1", True)])
def test_a_native_library_among_a_stages_files_counts_as_code(stages, tmp_path, monkeypatch, name, is_code):
    monkeypatch.setattr(traces, "code_has_run", False)
    write(tmp_path / "files" / name, "")
    workspace = Workspace(stages.cache, stages.node_cache)
    workspace.open(stages.add(tmp_path / "files"))
    workspace.close()
    assert traces.code_has_run == is_code


def test_a_stages_log_starts_with_its_own_output(server, fleet):
    for name in "ab":
        with_data(fleet, "print(place, 'speaks')\nreturn 2", name, place=name)
    assert fleet.run().ok
    logs = [path.read_text() for path in fleet.out.glob("runs/*/logs/**/*.log")]
    assert sorted(log.strip() for log in logs if "speaks" in log) == ["a speaks", "b speaks"]
