import json
import math

import polars
import pyarrow.feather
import pytest

from pipeline.core.errors import UsageError
from pipeline.reports.arrow_form import SCHEMAS
from pipeline.reports.rows import LayerRow
from pipeline.reports.run_files import (
    ipc_bytes,
    read_history,
    read_report,
    read_run,
    recorded_runs,
    write_run,
)
from pipeline.store import open_store
from tests.support.reports import HOSTILE, command, run, stage, variant


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def test_a_run_reads_back_as_it_was_written(store):
    report = run(
        variant(warnings=["few samples"], inputs={"source": "aa", "data": "bb"}, relative_error=math.inf),
        variant("bert", status="failed", failed_stage="export", error=HOSTILE),
        stages=[stage(node="a", attempts=2, wall_s=1.5, started_at=12.25, peak_rss_bytes=2**33)],
        layers=[LayerRow(model="resnet", target="cpu", precision="int8", layer="fc", range=3.0)],
        only=("b*", "r*"),
        interrupted=True,
        gpu_seconds_held=4.0,
    )
    write_run(store, report)
    assert read_run(store) == report


STORED_COLUMNS = {
    "variants": "status failed_stage error release validated_on cosine:double relative_error:double "
    "signal_error:double top1_agreement:double quantized_share:double calibration_samples:int64 "
    "artifact_bytes:int64 latency_ms:double backend validation_data warnings:list<item:string> "
    "inputs:map<string,string> deployed_error speedup:double matched_share:double kl:double "
    "perplexity:double reference_perplexity:double tokens_compared:int64 tokens_per_second:double "
    "continuations:list<item:string> task_metric task_score:double reference_score:double task_drop:double "
    "task_drop_low:double task_drop_high:double task_samples:int64 task_samples_available:int64 "
    "task_conclusive:bool recommended:bool recommended_reason limits:map<string,double> log "
    "task_higher_is_better:bool checkpoint",
    "stages": "stage outcome reason node attempts:int64 wall_s:double cpu_s:double gpu_s:double "
    "peak_rss_bytes:int64 started_at:double log saved_s:double graph",
    "layers": "layer op dtype range:double error:double reason graph",
}


@pytest.mark.parametrize("name", STORED_COLUMNS)
def test_the_stored_columns_keep_their_names_order_and_types(store, tmp_path, name):
    write_run(store, run(run_id="1"))
    schema = pyarrow.feather.read_table(tmp_path / f"runs/1/{name}.arrow").schema
    columns = [f"{each.name}:{each.type}".replace(" ", "").removesuffix(":string") for each in schema]
    assert " ".join(columns) == f"run_id model target precision {STORED_COLUMNS[name]}"
    assert schema.metadata[b"format_version"] == b"1"


@pytest.mark.parametrize("table", ["stages", "layers"])
def test_runs_with_and_without_the_graph_column_are_one_history(store, tmp_path, table):
    layer = LayerRow(model="clip", target="cpu", precision="int8", layer="fc", graph="text")
    for run_id in "12":
        write_run(store, run(run_id=run_id, stages=[stage(graph="text")], layers=[layer]))
    store.write(
        f"runs/1/{table}.arrow", ipc_bytes(read_report(tmp_path, "1", table=table).drop_columns("graph"))
    )
    assert read_history(tmp_path, table=table)["graph"].to_pylist() == [None, "text"]
    assert [row.graph for row in getattr(read_run(store, "1"), table)] == [None]


def test_latest_never_moves_back_and_a_damaged_one_is_repaired(store):
    write_run(store, run(run_id="2"))
    write_run(store, run(run_id="1"))
    assert json.loads(store.read("runs/latest.json")) == {"run_id": "2"}
    store.write("runs/latest.json", b"[")
    with pytest.raises(UsageError, match=r"latest\.json is damaged"):
        read_run(store)
    write_run(store, run(run_id="3"))
    assert read_run(store).run_id == "3"


def test_a_file_name_that_is_not_utf8_does_not_lose_the_report(store):
    write_run(store, run(variant(status="failed", error="bad \udcff.png", warnings=["\udcfe"])))
    row = read_run(store).variants[0]
    assert (row.error, row.warnings) == (r"bad \udcff.png", [r"\udcfe"])


def test_history_is_every_recorded_run_and_not_one_that_left_only_logs(store, tmp_path):
    write_run(store, run(variant(cosine=0.5), run_id="1"))
    write_run(store, run(variant(cosine=0.75), run_id="2", stages=[stage()]))
    store.write("runs/3/logs/export.log", b"killed")
    store.write("runs/mine/run.json", b"{}")
    store.write("runs/2.copy/run.json", store.read("runs/2/run.json"))
    assert list(recorded_runs(store)) == ["2", "1"]
    assert read_history(tmp_path).select(["run_id", "cosine"]).to_pydict() == {
        "run_id": ["1", "2"],
        "cosine": [0.5, 0.75],
    }
    assert read_report(tmp_path)["cosine"].to_pylist() == [0.75]
    assert read_report(tmp_path, "1")["cosine"].to_pylist() == [0.5]
    assert read_report(tmp_path, table="stages")["stage"].to_pylist() == ["export"]


def test_runs_without_the_later_columns_read_like_the_rest(store, tmp_path):
    for run_id in "12":
        write_run(store, run(variant(signal_error=0.5), run_id=run_id))
    table = read_report(tmp_path, "1").drop_columns(["signal_error", "deployed_error"])
    store.write("runs/1/variants.arrow", ipc_bytes(table))
    facts = json.loads(store.read("runs/1/run.json"))
    store.write(
        "runs/1/run.json", json.dumps({k: facts[k] for k in facts.keys() - {"zoo", "warnings"}}).encode()
    )
    history = read_history(tmp_path)
    assert history.schema == SCHEMAS["variants"] and history["signal_error"].to_pylist() == [None, 0.5]
    assert command("diff", tmp_path).exit_code == 0
    scanned = polars.scan_ipc(tmp_path / "runs/*/variants.arrow").select("run_id", "cosine")
    assert scanned.collect()["run_id"].to_list() == ["1", "2"]


def test_a_missing_run_names_those_that_exist(store):
    with pytest.raises(UsageError, match="no run in this output"):
        read_run(store)
    write_run(store, run(run_id="1"))
    with pytest.raises(UsageError, match="The latest runs are 1"):
        read_run(store, "9")
    with pytest.raises(UsageError, match="not a run id"):
        read_run(store, "../1")


@pytest.mark.parametrize("name", ["run.json", "variants.arrow", "stages.arrow", "layers.arrow"])
def test_a_damaged_file_is_named(store, name):
    write_run(store, run(variant(), run_id="1"))
    store.write(f"runs/1/{name}", store.read(f"runs/1/{name}")[:-20])
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        read_run(store)


def test_a_later_format_is_refused(store):
    write_run(store, run(run_id="1"))
    later = SCHEMAS["variants"].with_metadata({"format_version": "2"}).empty_table()
    store.write("runs/1/variants.arrow", ipc_bytes(later))
    with pytest.raises(UsageError, match=r"format version 2.*Upgrade"):
        read_run(store)


@pytest.mark.parametrize(
    ("status", "interrupted", "code"),
    [("validated", False, 0), ("built", False, 0), ("built", True, 1)]
    + [(status, False, 1) for status in ("rejected", "failed", "unschedulable")],
)
def test_exit_code(status, interrupted, code):
    assert run(variant(), variant("other", status=status), interrupted=interrupted).exit_code == code
