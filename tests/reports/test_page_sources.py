"""What the page takes from outside its run's tables."""

from pipeline.reports.record import record_run
from pipeline.reports.views import figures, history, logs
from pipeline.store import open_store
from tests.support.reports import run, scored, variant


def failed(model, error="Broken.", **fields):
    return variant(model, status="failed", error=error, **fields)


def test_a_tail_is_short_and_plain(tmp_path):
    store = open_store(tmp_path)
    ending = b"10%\r50%\r100%\r\n\x1b[31mred\x1b[0m \xff\n" + b"x" * 9999 + b"\n\n"
    store.write("runs/1/logs/a/export.log", b"line\n" * 100_000 + ending)
    row = failed("a", "Broken.\nLog: runs/1/logs/a/export.log")  # as 181fee3 names a log
    (tail,) = logs.read_tails(store, run(row, run_id="1")).values()
    assert tail.split("\n") == [*["line"] * 37, "100%", "red \ufffd", "x" * 297 + "..."]


def test_a_tail_has_no_password_or_signature_of_an_address(tmp_path):
    store = open_store(tmp_path)
    store.write("runs/1/logs/a/samples.log", b"403: https://bob:p@ss@db/a@b and https://x/y?sig=abc failed")
    (tail,) = logs.read_tails(store, run(failed("a", log="logs/a/samples.log"), run_id="1")).values()
    assert tail == "403: https://<hidden>@db/a@b and https://x/y?<hidden> failed"


def test_only_a_log_of_the_run_is_read_and_a_missing_one_is_no_error(tmp_path):
    store = open_store(tmp_path)
    for path in ("private.log", "runs/1/private.log", "runs/1/logs/a/other.log"):
        store.write(path, b"private")
    paths = ["../../private.log", "logs/../private.log", str(tmp_path / "private.log"), "logs/a/gone.log"]
    assert logs.read_tails(store, run(*(failed("a", log=path) for path in paths), run_id="1")) == {}


def test_a_rare_cause_keeps_its_tail_among_many(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_TAILS", 3)
    store = open_store(tmp_path)
    rows = [failed(name, "Rare." if name == "z" else "Common.", log=f"logs/{name}/x.log") for name in "abcdz"]
    for row in rows:
        store.write(f"runs/1/{row.log}", row.model.encode())
    assert list(logs.read_tails(store, run(*rows, run_id="1")).values()) == ["a", "z", "b"]


def test_history_has_the_last_earlier_runs_that_can_be_read(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    for run_id in "123456":
        record_run(store, run(variant(), run_id=run_id))
    store.write("runs/3/variants.arrow", b"")
    store.write("runs/2 copy/notes.txt", b"")
    assert list(history.read_earlier(store, run(variant(), run_id="5"))) == ["1", "2", "4"]
    monkeypatch.setattr(history, "MAX_ROWS", 2)
    assert list(history.read_earlier(store, run(variant(), run_id="5"))) == ["4"]


def test_a_refused_checkpoint_shows_its_own_score_and_no_figure_that_it_lacks():
    own = {"task_metric": "accuracy", "reference_score": 0.1}
    refused = variant(precision="int8", status="rejected", failed_stage="score", **own)
    assert figures.before_and_after(scored(), refused) == [("Reference score", "0.9600", "0.1000")]
    spells = history.spells({"1": [scored()], "2": [refused]})[refused.variant]
    assert [spell.score for spell in spells] == [0.95, 0.1]
