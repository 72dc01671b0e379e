"""However a run ends, someone hears of it, and the program that called it lives on."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pipeline
from pipeline.core.errors import FleetError, StoreError, UsageError, ZooError
from pipeline.fleet import run as fleet_run
from pipeline.reports.run_files import read_run
from pipeline.store import open_store
from tests.support.fleet import COMMAND, wait_until
from tests.support.minio import free_port
from tests.support.reports import command
from tests.support.webhook import listening

JOB = Path(pipeline.__file__).parents[1] / "jobs/convert_fleet.py"


@pytest.fixture
def told(fleet, monkeypatch):
    """What the webhook of a zoo with one model has got."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fleet.onnx_model("net")
    with listening() as server:
        fleet.zoo["notify"] = {"webhook": server.url, "prometheus": "fleet.prom"}
        yield server.bodies


@pytest.fixture
def received():
    """The signals that reached the program's own handlers."""
    numbers = []
    before = {n: signal.signal(n, lambda n, _: numbers.append(n)) for n in (signal.SIGTERM, signal.SIGHUP)}
    yield numbers
    for number, handler in before.items():
        signal.signal(number, handler)


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("run", [pipeline.run, lambda zoo: command("run", zoo)])
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"targets": {"cpu": {"backend": "none"}}}, "zoo.yaml:"),
        ({"output": "${NOT_SET}", "buckets": 3}, "NOT_SET"),
        ({"output": "net.onnx/out"}, "net.onnx"),
        ({"output": "nets.py/out"}, "cannot be written"),
    ],
)
def test_a_run_that_cannot_start_says_so_once(fleet, told, run, keys, said):
    fleet.zoo |= keys
    with pytest.raises(UsageError):
        run(fleet.save())
    (body,) = told
    assert (body["ok"], body["run_id"]) == (False, None) and said in body["error"] and said in body["text"]
    metrics = (fleet.folder / "fleet.prom").read_text()
    assert "run_ok 0.0" in metrics and "run_error 1.0" in metrics and "deployed_failing" not in metrics


def test_a_cluster_that_is_not_there_is_told_of(fleet, told):
    with pytest.raises(UsageError):
        fleet.run(address=f"127.0.0.1:{free_port()}")
    assert ["Cannot join" in body["error"] for body in told] == [True]


def test_a_recipient_that_cannot_be_read_does_not_silence_the_other(fleet, told):
    fleet.zoo["notify"] |= {"prometheus": "${NOT_SET}/fleet.prom", "mail": "me"}
    with pytest.raises(ZooError):
        fleet.run()
    assert len(told) == 1 and not list(fleet.folder.rglob("*.prom"))


@pytest.mark.parametrize(
    ("error", "said"), [(StoreError("The store is gone"), "is gone"), (KeyError("hunter2"), "KeyError")]
)
def test_a_run_that_cannot_go_on_says_so_and_quotes_no_stranger(
    fleet, told, in_process, monkeypatch, error, said
):
    monkeypatch.setattr(fleet_run, "convert_all", raising(error))
    with pytest.raises((FleetError, KeyError)):
        fleet.run()
    (body,) = told
    assert said in body["error"] and "hunter2" not in str(body)


def test_a_report_that_is_lost_is_told_of_with_its_cause_and_patiently(fleet, in_process, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pipeline.reports.notify.RETRY_PAUSES_S", (0, 0))
    monkeypatch.setattr(fleet_run, "record_run", raising(StoreError("The disk is full")))
    fleet.onnx_model("net")
    with listening() as server:
        server.answers.append(503)
        fleet.zoo["notify"] = {"webhook": server.url}
        assert not fleet.run().ok
    assert ["The disk is full" in body["text"] for body in server.bodies] == [True, True]


def test_an_unexpected_exception_is_exit_2_with_its_traceback():
    script = "import pipeline.cli as c, pipeline.cli.commands as m; m.app = lambda *_, **__: 1 / 0; c.main()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2 and "ZeroDivisionError" in done.stderr


def test_a_signal_before_the_store_has_answered_is_told_of(fleet, told, received, monkeypatch):
    monkeypatch.setattr(fleet_run, "new_run_id", lambda store: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(UsageError, match="stopped before"):
        fleet.run()
    assert len(told) == 1 and not received


def test_a_signal_while_the_report_is_saved_waits_for_it(fleet, told, in_process, received, monkeypatch):
    def record(store, report, record=fleet_run.record_run):
        signal.raise_signal(signal.SIGTERM)
        assert not received
        record(store, report)

    monkeypatch.setattr(fleet_run, "record_run", record)
    assert fleet.run().ok and read_run(open_store(fleet.out)).ok
    assert [(body["ok"], body["error"]) for body in told] == [(True, None)] and received == [signal.SIGTERM]


def test_an_interruption_is_told_of_while_the_store_hangs(fleet, told, in_process, received, monkeypatch):
    def record(store, report):
        signal.raise_signal(signal.SIGHUP)
        wait_until(lambda: told, timeout=30)

    in_process.before = lambda job: signal.raise_signal(signal.SIGHUP)
    monkeypatch.setattr(fleet_run, "record_run", record)
    assert fleet.run().interrupted and [body["interrupted"] for body in told] == [True] and not received


def test_a_run_that_a_signal_ended_tries_its_webhook_once(fleet, in_process, received, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fleet.onnx_model("net")
    in_process.before = lambda job: signal.raise_signal(signal.SIGTERM)
    with listening() as server:
        server.answers.append(503)
        fleet.zoo["notify"] = {"webhook": server.url}
        assert fleet.run().interrupted and len(server.bodies) == 1


def test_under_nohup_a_hangup_changes_nothing(fleet, told, in_process, received):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_process.before = lambda job: signal.raise_signal(signal.SIGHUP)
    assert fleet.run().ok and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_a_notebooks_interrupt_ends_the_run(fleet, told, in_process):
    async def interrupt(job, on_start):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(30)

    async def cell():
        return fleet.run()

    in_process.execute = interrupt
    assert asyncio.run(cell()).interrupted and len(told) == 1


@pytest.mark.slow
def test_a_run_whose_terminal_is_closed_is_recorded_and_told_of(fleet, told):
    gate = fleet.held_model("net")
    window, terminal = pty.openpty()
    with_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    driver = subprocess.Popen(
        [sys.executable, "-c", with_terminal, *COMMAND, "run", fleet.save()],
        stdin=terminal,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        wait_until(lambda: os.read(window, 1 << 16) and any(gate.folder.iterdir()))
        os.close(window)
        assert driver.wait(60) == 1
    finally:
        driver.kill()
    assert read_run(open_store(fleet.out)).interrupted and [body["interrupted"] for body in told] == [True]


CALLER = """
import signal, sys, time
{imports}
import pipeline, pipeline.fleet.run as run

def record_slowly(*arguments, record=run.record_run):
    time.sleep(3.5)  # Ray's handler would abort the process after three seconds
    record(*arguments)

run.record_run = record_slowly
signal.signal(signal.SIGTERM, lambda *_: print("mine"))
print(pipeline.run(sys.argv[1]).interrupted)
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["", "import ray"])
def test_a_program_outlives_sigterm_and_keeps_its_handler(fleet, told, imports):
    gate = fleet.held_model("net")
    script = [sys.executable, "-c", CALLER.format(imports=imports), fleet.save()]
    with subprocess.Popen(script, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as caller:
        try:
            gate.waiting()
            caller.terminate()
            out, err = caller.communicate(timeout=60)
        finally:
            caller.kill()
    assert (caller.returncode, out.split()) == (0, ["True", "mine"]) and "SIGTERM" not in err, err
    assert read_run(open_store(fleet.out)).interrupted and len(told) == 1


CTRL_C_AT_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def as_numpy_does():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError from None

sys.addaudithook(lambda what, about: what == "import" and about[0] == {module!r} and {press})
sys.argv[1:] = ["run", "zoo.yaml"]
{start}
"""
SCRIPT = "from pipeline.cli import main; main()"
PRESS = "signal.raise_signal(signal.SIGINT)"


@pytest.mark.parametrize(
    ("start", "module", "press"),
    [
        (SCRIPT, "typer", PRESS),
        ("runpy.run_module('pipeline', run_name='__main__')", "typer", PRESS),
        (f"del sys.argv[1]; runpy.run_path('{JOB}', run_name='__main__')", "typer", PRESS),
        (SCRIPT, "pydantic", "as_numpy_does()"),
        (SCRIPT, "pydantic", "Finalizer()"),
    ],
)
def test_ctrl_c_during_the_imports_prints_nothing(start, module, press):
    script = CTRL_C_AT_IMPORT.format(start=start, module=module, press=press)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode in (130, -signal.SIGINT) and done.stderr == ""
