import csv
import io
import json
import math
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from pipeline.core.errors import UsageError
from pipeline.reports.record import record_run
from pipeline.reports.run_files import read_report
from pipeline.store import open_store
from tests.support.reports import HOSTILE, command, run, stage, variant

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1", HOSTILE]


@pytest.fixture
def output(tmp_path):
    store = open_store(tmp_path / "out")
    record_run(store, run(variant(inputs={"source": "a"}), run_id="1"))
    bigger = variant(artifact_bytes=1_200_000, cosine=0.9998, inputs={"source": "b"})
    record_run(store, run(bigger, run_id="2", stages=[stage()]))
    return tmp_path / "out"


def exported(tmp_path, export, *variants):
    record_run(open_store(tmp_path), run(*variants))
    return command("report", tmp_path, "--format", export).stdout


def test_report_shows_the_latest_run_or_the_one_named(output, tmp_path):
    assert "1.2 MB" in command("report", output).stdout
    assert "1.0 MB" in command("report", output, "--run", "1").stdout
    assert command("report", output, "--html", tmp_path / "page.html").exit_code == 0
    assert (tmp_path / "page.html").read_bytes() == (output / "runs/2/report.html").read_bytes()
    assert "size 1.0 MB -&gt; 1.2 MB" in (tmp_path / "page.html").read_text()


def test_a_damaged_earlier_run_does_not_cost_this_run_its_page(output):
    (output / "runs/2/variants.arrow").write_bytes(b"")
    record_run(open_store(output), run(variant(), run_id="3"))
    assert "1 of 1 variant published" in (output / "runs/3/report.html").read_text()


def test_diff_exits_1_on_a_regression(output):
    result = command("diff", output)
    assert result.exit_code == 1 and "(changed: source)" in result.stdout
    assert command("diff", output, "--size", "0.3").exit_code == 0
    assert command("diff", output, "2", "1").exit_code == 0
    with pytest.raises(UsageError, match="compared with itself"):
        command("diff", output, "2")


def test_the_signal_error_is_in_every_view_and_may_regress(tmp_path):
    for run_id, error in (("1", 0.1), ("2", 0.137)):
        record_run(open_store(tmp_path), run(variant(signal_error=error), run_id=run_id))
    for flags in ([], *(["--format", export] for export in ("csv", "json", "markdown"))):
        assert "0.137" in command("report", tmp_path, *flags).stdout
    assert '"Signal error":"0.14"' in (tmp_path / "runs/2/report.html").read_text()
    assert "signal error 0.1 -> 0.137" in command("diff", tmp_path).stdout
    assert [command("diff", tmp_path, "--signal", share).exit_code for share in (0.25, 0.5)] == [1, 0]


def test_parquet_holds_the_same_table(output):
    data = command("report", output, "--format", "parquet", "--table", "stages").stdout_bytes
    assert pyarrow.parquet.read_table(io.BytesIO(data)) == read_report(output, table="stages")


def test_json_is_strict_and_history_has_every_run(output, tmp_path):
    rows = json.loads(command("report", output, "--format", "json", "--history").stdout)
    assert [(row["run_id"], row["inputs"]) for row in rows] == [
        ("1", {"source": "a"}),
        ("2", {"source": "b"}),
    ]
    (row,) = json.loads(exported(tmp_path, "json", variant(relative_error=math.inf, error=HOSTILE)))
    assert (row["relative_error"], row["error"]) == (None, HOSTILE)


def test_in_csv_no_text_is_a_formula_and_numbers_stay_numbers(tmp_path):
    variants = [variant(text, error=f'a;=1,"b"\n{text}', cosine=-0.5) for text in FORMULAS]
    rows = list(csv.DictReader(io.StringIO(exported(tmp_path, "csv", *variants))))
    assert [row["model"][0] for row in rows] == ["'"] * len(FORMULAS)
    assert (rows[0]["model"], rows[0]["cosine"], rows[0]["error"]) == ("'=1+1", "-0.5", "a;'=1,\"b\"\n'=1+1")


def test_in_markdown_text_breaks_no_row_and_makes_no_link(tmp_path):
    text = exported(tmp_path, "markdown", variant("my_net", status="failed", error="a|b\n[x](y) <b> _c_ \\|"))
    assert text.splitlines()[2].endswith(
        r"| my_net | cpu | fp32 | failed | a\|b \[x\](y) &lt;b&gt; \_c\_ \\\| |"
    )


def test_markdown_shows_limits_and_marks_only_the_recommended_variant(tmp_path):
    best = variant(recommended=True, limits={"cosine": 0.99, "kl": 0.5})
    _, _, first, second = exported(tmp_path, "markdown", best, variant("other")).splitlines()
    assert first.endswith("| True | cosine 0.99, kl 0.5 |") and second.endswith("|  |  |")


def test_the_query_in_the_docs_gives_a_models_history(output, monkeypatch):
    pages = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").rglob("*.md"))
    monkeypatch.chdir(output.parent)
    record_run(open_store(output), run(variant("resnet18", cosine=0.5), run_id="3"))
    record_run(open_store(output), run(variant("resnet18", cosine=0.75), run_id="4"))
    exec(re.search(r"```python\n(import polars[^`]*read_history[^`]*)```", pages)[1], names := {})
    assert names["history"].filter(model="resnet18")["cosine"].to_list() == [0.5, 0.75]
