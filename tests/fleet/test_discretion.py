"""No release or report holds a function's `args`."""

from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO

import pytest

from pipeline.reports.notify import webhook_payload
from pipeline.runtime.sealed import seal, unseal
from pipeline.scheduler.ray.child import Request, versions_in_key
from pipeline.scheduler.ray.supervisor import Supervisor
from pipeline.scheduler.usercode.beside import answer
from tests.support.reading import with_data
from tests.support.reports import command

CODE = """
def score(outputs, reference, **args):
    print("scoring with", args)
    return 1.0

def rows(where, options):
    print(where, options)
    token = options["headers"][0].split()[1]
    raise RuntimeError(f"{where} refused {token} and pa55/word, pin {options['pin']}")
"""
SECRETS = ["tr0ub4dor", "pa55", "ghp_0123456789", "90210777"]


@pytest.fixture
def metric(fleet, in_process, monkeypatch):
    execute = in_process.execute

    async def with_a_log(job, on_start):
        with redirect_stdout(StringIO()) as log:
            outcome = await execute(job, on_start)
        return replace(outcome, log=log.getvalue())

    monkeypatch.setattr(in_process, "execute", with_a_log)
    (fleet.folder / "private.py").write_text(CODE)
    return {"fp32": {"metric": {"function": "private.py:score", "args": {"colour": "tr0ub4dor"}, "min": 0.5}}}


def test_whatever_they_are_named_and_wherever_the_code_puts_them(fleet, metric):
    fleet.onnx_model("scored", tolerance=metric)
    args = {
        "where": "db://me:pa55%2Fword@host/rows",
        "options": {"headers": ["Bearer ghp_0123456789"], "pin": 90210777},
    }
    fleet.onnx_model("broken", data={"validation": {"factory": "private.py:rows", "args": args}})
    report = fleet.run()
    assert [row.status for row in report.variants] == ["validated", "failed"]
    assert "<args.where> refused <args.options>" in report.variants[1].error
    files = [file for top in ("models", "runs") for file in (fleet.out / top).rglob("*") if file.is_file()]
    texts = [file.read_text(errors="replace") for file in files] + [str(webhook_payload(report))]
    texts += [
        command("report", fleet.out, "--format", "json", "--table", t).stdout for t in ("variants", "stages")
    ]
    assert any("scoring with {'colour': '<args.colour>'}" in text for text in texts)
    assert [secret for secret in SECRETS if any(secret in text for text in texts)] == []


def test_a_current_release_that_holds_them_is_replaced(fleet, metric):
    fleet.onnx_model("net", tolerance=metric)
    old = fleet.run().variants[0].release
    file = fleet.out / old / "manifest.json"
    manifest = unseal(file.read_bytes(), "")
    file.write_bytes(seal({**manifest, "tolerance": manifest["tolerance"] | metric["fp32"]}))
    (fleet.out / "cache/models/net.json").unlink()
    new = fleet.run().variants[0].release
    assert new != old and "tr0ub4dor" not in (fleet.out / new / "manifest.json").read_text()


def test_nor_the_value_of_a_variable_that_the_code_read(fleet, in_process, monkeypatch):
    supervisor = Supervisor(1, answer, uses_gpu=False)

    async def in_a_child(job, on_start):
        request = Request(job.stage, job.key, versions_in_key(job.stage), str(fleet.out), {}, None)
        return supervisor.run(request, 120, 1 << 32)

    monkeypatch.setattr(in_process, "execute", in_a_child)
    monkeypatch.setenv("CONVERT_FLEET_NODE_CACHE", str(fleet.folder / "node"))
    monkeypatch.setenv("WAREHOUSE", "db://me:tr0ub4dor@host/rows")
    with_data(fleet, "print(where := os.environ['WAREHOUSE'])\nraise OSError(where[8:17] + ' is refused')")
    assert "<WAREHOUSE> is refused" in fleet.run().variants[0].error
    assert not any(b"tr0ub4dor" in file.read_bytes() for file in fleet.out.rglob("*") if file.is_file())
