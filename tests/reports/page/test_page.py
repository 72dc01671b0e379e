import math

import pytest
from playwright.sync_api import expect

from pipeline.reports.diff import compare
from pipeline.reports.rows import LayerRow
from pipeline.reports.thresholds import Thresholds
from tests.support.reports import HOSTILE, STARTED_AT, fleet, run, stage, variant


def test_1000_models_can_be_filtered_and_sorted(show):
    page = show(fleet())
    models = page.locator("#grid tbody th")
    expect(page.locator("section").first).to_contain_text("Bad key.")
    expect(page.locator(".concern")).to_have_count(2)
    expect(models).to_have_count(100)
    expect(models.first).to_have_text("model-0007")
    page.select_option("#sort", "error")
    expect(models.first).to_have_text("model-0999")
    page.click("#more")
    expect(models).to_have_count(400)
    page.fill("#filter", "MODEL-042 int8")
    expect(models).to_have_count(10)
    expect(page.locator("#grid thead th")).to_have_text(["Model", "cpu int8", "h100 int8"])
    expect(page.locator("#by-size circle")).to_have_count(10)
    page.fill("#filter", "")
    page.click(".tile.failed")
    expect(models).to_have_text(["model-0007"])


def test_a_column_heading_sorts_by_that_column(show):
    errors = {("a", "fp16"): 0.001, ("a", "int8"): 0.1, ("b", "fp16"): 0.002, ("b", "int8"): 0.05}
    page = show(
        run(*(variant(model, "cpu", p, relative_error=error) for (model, p), error in errors.items()))
    )
    for column, order in [("cpu fp16", ["b", "a"]), ("cpu int8", ["a", "b"])]:
        page.get_by_role("button", name=column, exact=True).click()
        expect(page.locator("#grid tbody th")).to_have_text(order)


def test_worst_layers_timeline_and_cache(show):
    layers = [
        LayerRow(model="resnet", target="cpu", precision="int8", layer=f"l{n}", error=n / 99)
        for n in range(20)
    ]
    stages = [
        stage("export", node="node-a", started_at=STARTED_AT, wall_s=10),
        stage("reference", node="node-a", started_at=STARTED_AT + 5, wall_s=5),
        stage("build", node="node-b", started_at=STARTED_AT + 10, wall_s=20),
        stage("calibrate", "cached", saved_s=90),
    ]
    page = show(run(variant(precision="int8"), layers=layers, stages=stages))
    export, reference, build = (bar.bounding_box() for bar in page.locator("#timeline rect").all())
    assert build["width"] == pytest.approx(2 * export["width"], rel=0.01)
    assert export["y"] < reference["y"] < build["y"]
    expect(page.locator("#timeline")).to_contain_text("node-b")
    expect(page.locator("#cache tr").nth(1)).to_contain_text("1m 30s")
    page.click(".cell")
    expect(page.locator(".layers td:first-child")).to_have_text([f"l{n}" for n in range(19, 11, -1)])


def test_a_stage_and_a_layer_name_their_graph(show):
    layer = LayerRow(model="resnet", target="cpu", precision="fp32", layer="fc", error=0.1, graph="text")
    page = show(run(variant(), layers=[layer], stages=[stage(started_at=STARTED_AT, graph="image")]))
    expect(page.locator("#timeline rect")).to_contain_text("export resnet (image graph)")
    page.click(".cell")
    expect(page.locator(".layers td:first-child")).to_have_text("text: fc")


def test_names_and_errors_stay_text(show):
    row = variant(HOSTILE, HOSTILE, status="rejected", error=f"<!--<script>{HOSTILE}", warnings=[HOSTILE])
    row.relative_error, row.artifact_bytes, row.log = 0.5, 10, "logs/a/b.log"
    row.task_metric, row.task_score, row.recommended_reason = HOSTILE, 0.5, HOSTILE
    report = run(
        row,
        variant("__proto__", relative_error=math.nan),
        layers=[LayerRow(model=HOSTILE, target=HOSTILE, precision="fp32", layer=HOSTILE, error=math.inf)],
        stages=[stage(HOSTILE, node=HOSTILE, started_at=STARTED_AT)],
        only=(HOSTILE,),
    )
    diff = compare([run(variant(HOSTILE, HOSTILE))], report, Thresholds())
    page = show(report, diff, output=f"javascript:{HOSTILE}", tails={row.log: HOSTILE})
    page.click(".cell.rejected")
    page.reload()  # the name comes back out of the address
    parts = ("header", "footer", "#attention pre", "#changes", "#grid", "#timeline", "#cache")
    for part in (*parts, "dialog h2", "dialog dl", "dialog .tail", ".layers td"):
        expect(page.locator(part).first).to_contain_text('<img src=x onerror="window.pwned=1"></script>')
    assert page.evaluate("[window.pwned, document.images.length]") == [None, 0]
    assert not page.locator("a:not([href^='#'])").count()


def test_a_run_that_was_interrupted_at_once(show):
    page = show(run(interrupted=True))
    expect(page.locator("h1")).to_contain_text("Interrupted")
    expect(page.locator("#timeline")).to_contain_text("No stage had to run")


def test_continuations_stand_side_by_side_as_text(show):
    texts = ["Once <b>upon</b>", "<img src=x> a time", "</script> a hill"]
    page = show(run(variant("chat", kl=0.05, tokens_per_second=40.0, continuations=texts)))
    expect(page.locator(".cell")).to_contain_text("KL 0.05")
    page.click(".cell")
    expect(page.locator(".prose td")).to_have_text(texts)
