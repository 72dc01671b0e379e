"""What the page says of a variant, and that it can be read on any screen."""

import pytest
from playwright.sync_api import expect

from pipeline.reports.diff import compare
from pipeline.reports.rows import LayerRow
from pipeline.reports.thresholds import Thresholds
from tests.support.reports import STARTED_AT, run, scored, stage, variant

# Whatever sticks out of its box or of the screen, and any text that is squeezed into a sliver.
FAULTS = """() => [...document.querySelectorAll("body *:not(svg *)")].filter((node) => {
  if (!node.checkVisibility() || node.matches("input, select, option")) return false;
  const { width, height, right } = node.getBoundingClientRect();
  const isSliver = node.matches("td, th, dd, p") && node.innerText.length > 8 && width < 48 && height > 60;
  return isSliver || right > innerWidth + 1 || (node.clientWidth && node.scrollWidth > node.clientWidth + 1);
}).map((node) => node.outerHTML.slice(0, 100))"""


def figure(page, name):
    return page.locator("dialog dl div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def test_the_score_the_speedup_and_the_recommendation(show):
    best = scored(recommended=True, recommended_reason="the fastest that passed")
    page = show(run(best, scored(precision="fp16", task_conclusive=False, task_samples=40)))
    expect(page.locator(".cell").last).to_contain_text("★ recommendedaccuracy 0.9500")
    expect(page.locator(".cell").last).to_contain_text("2.50x")
    page.locator(".cell").first.click()
    expect(figure(page, "Samples scored")).to_have_text("40 of 50,000, too few to tell")
    page.locator("dialog").get_by_role("link", name="int8").click()
    expect(page.locator("dialog")).to_contain_text("★ recommended: the fastest that passed")
    expect(figure(page, "Reference score")).to_have_text("0.9600")
    expect(figure(page, "Drop (95% interval)")).to_have_text("0.01 (0.006 to 0.014)")
    expect(figure(page, "Samples scored")).to_have_text("2,000 of 50,000")


def test_a_refused_checkpoint_shows_pytorchs_score(show):
    figures = {"task_metric": "accuracy", "reference_score": 0.1, "limits": {"reference_score": 0.9}}
    page = show(run(variant(status="rejected", failed_stage="score", **figures)))
    expect(page.locator(".cell")).to_contain_text("accuracy 0.1000 unconverted")
    page.click(".cell")
    expect(page.locator(".missed dd")).to_have_text("0.1000missed: at least 0.9")


def test_limits_stand_beside_figures_and_a_near_miss_can_be_seen(show):
    limits = {"relative_error": 0.1, "cosine": 0.99, "quantized_share": 0.5, "task_score": 1.5}
    figures = {
        "relative_error": 0.1004,
        "cosine": 0.995,
        "quantized_share": 0.0,
        "task_higher_is_better": False,
    }
    page = show(run(scored(status="rejected", error="Too little is in int8.", limits=limits, **figures)))
    expect(page.locator("#attention")).not_to_contain_text("keep_float")
    page.click(".cell")
    expect(figure(page, "Cosine")).to_have_text("0.99500at least 0.99")
    expect(figure(page, "Score")).to_have_text("0.9500at most 1.5")
    expect(page.locator(".missed dd")).to_have_text(["0.1004missed: at most 0.1", "0%missed: at least 50%"])


def test_what_changed_has_before_and_after_even_where_it_got_better(show):
    report = run(scored(artifact_bytes=500_000, cosine=0.99999, inputs={"source": "b"}))
    page = show(report, compare([run(scored(inputs={"source": "a"}))], report, Thresholds()))
    cells = ["Cosine", "0.99990", "0.99999", "Size", "1.0 MB", "500.0 kB"]
    expect(page.locator("#changes td")).to_have_text(cells)


def test_a_models_history_has_a_row_for_each_change(show):
    def night(score, source):
        return [scored(score=score, checkpoint=source), variant("other")]

    cut_short = [variant(precision="int8", status="failed")]
    earlier = {"1": night(0.9, "aaa"), "2": cut_short, "3": night(0.9, "aaa"), "4": night(0.8, "bbb")}
    page = show(run(*night(0.95, "ccc"), run_id="5"), earlier=earlier)
    page.locator("#grid").get_by_role("link", name="resnet").click()
    column = ".history td[data-label^='{}']".format
    expect(page.locator(column("Since"))).to_have_text(["This run", "4", "1" + "2 runs"])
    expect(page.locator(column("Checkpoint"))).to_have_text(["ccc", "bbb", "aaa"])
    expect(page.locator(column("Score"))).to_have_text(["0.9500", "0.8000", "0.9000"])
    first, same, worst, best = (float(dot.get_attribute("cy")) for dot in page.locator("dialog circle").all())
    assert best < first == same < worst


@pytest.mark.parametrize(("width", "targets"), [(390, 2), (768, 2), (1280, 2), (1280, 6)])
def test_nothing_is_cut_off_or_squeezed(show, page, width, targets):
    model, release = "sentence-transformers-paraphrase-multilingual-MiniLM-L12-v2", f"models/{'0f' * 32}"

    def night(score):
        fields = {
            "score": score,
            "release": release,
            "checkpoint": f"{'best_' * 12}model.ckpt {score:.10f}",
            "recommended": True,
        }
        texts = {"log": "logs/a/b.log", "continuations": ["Once upon a time, there was"] * 3}
        precisions = ("fp32", "fp16", "int8", "int4")
        rows = [scored(model, f"gpu-{n}", p, **fields, **texts) for n in range(targets) for p in precisions]
        return [*rows, variant("b", "gpu-0", "fp16", "unschedulable", error="No node has this GPU. " * 9)]

    name, why = "encoder.layer.11.attention.output.dense/MatMul_1", "its input has outliers"
    layer = LayerRow(model=model, target="gpu-0", precision="fp16", layer=name, op="MatMul", reason=why)
    report = run(
        *night(0.91), layers=[layer], stages=[stage("check_generation", started_at=STARTED_AT, wall_s=4000)]
    )
    page.set_viewport_size({"width": width, "height": 800})
    diff = compare([run(*night(0.95))], report, Thresholds())
    show(report, diff, earlier={"20270114T080000.000Z-aaaa": night(0.95)}, output="s3://" + "long" * 30)
    for view in ("", f"variant={model}/gpu-0/fp16", f"model={model}"):
        page.goto(f"{page.url.partition('#')[0]}#{view}")
        expect(page.locator("dialog")).to_be_visible(visible=bool(view))
        assert page.evaluate(FAULTS) == []
