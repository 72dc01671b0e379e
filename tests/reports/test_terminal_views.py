import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.wording import printable
from pipeline.reports.views.progress import Progress
from pipeline.reports.views.summary import print_summary
from tests.support.reports import HOSTILE, fleet, run, scored, stage, variant


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def capable_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_a_small_run_shows_each_variant_whole_and_each_cause_once(capsys):
    name = "long-" * 30
    errors = {model: f"No such key. Set `key`.\nLog: runs/1/logs/{model}.log" for model in ("bert", "vit")}
    failed = [variant(model, status="failed", failed_stage="export", error=errors[model]) for model in errors]
    print_summary(run(variant(name, latency_ms=1.25), *failed, run_id="1"), "out")
    out, err = capsys.readouterr()
    assert re.search(rf"{name} +cpu +fp32 +validated +0\.99990 +0\.01 +1\.0 MB +1\.25 ms\n", out)
    assert (
        "failed in export: bert/cpu/fp32, vit/cpu/fp32\n  No such key. Set `key`.\n"
        "  log: out/runs/1/logs/bert.log\n"
    ) in out
    assert "3 variants: 1 validated, 2 failed." in out
    assert "top-1" not in out
    assert err == ""


def test_the_summary_shows_the_speedup_of_what_is_not_fp32(capsys):
    exact = variant(speedup=1.0)
    print_summary(run(exact), "out")
    assert "speedup" not in capsys.readouterr().out
    print_summary(run(exact, variant(precision="int8", speedup=2.957)), "out")
    assert re.search(r"speedup\n.* fp32 .* -\n.* int8 .* 2\.96x\n", capsys.readouterr().out)


def test_the_summary_shows_scores_and_what_to_deploy_where_there_is_a_choice(capsys):
    best = scored(recommended=True, recommended_reason="the fastest", task_conclusive=False)
    print_summary(run(variant(), best, variant("alone", recommended=True)), "out")
    out = capsys.readouterr().out
    figures = r"accuracy +0\.9500 +0\.9600 +0\.01 \(0\.006 to 0\.014\) +2,000 of 50,000, too few to tell"
    assert re.search(rf"samples\nresnet +cpu +int8 +{figures}\n\n", out)
    assert "Recommended:\n  resnet/cpu/int8: the fastest\n\n" in out
    print_summary(run(*(scored(str(n), recommended=n < 7) for n in range(61))), "out")
    assert re.search(r"validated +recommended\ncpu +int8 +61 +7\n", capsys.readouterr().out)


def test_a_rejection_names_its_log_and_gets_no_advice_but_its_own(capsys):
    row = variant(status="rejected", error="Too much stayed in float.", log="logs/resnet/quantize.log")
    print_summary(run(row, run_id="1"), "out")
    assert (
        "  Too much stayed in float.\n  log: out/runs/1/logs/resnet/quantize.log\n" in capsys.readouterr().out
    )


def test_the_summary_says_what_was_not_checked(capsys):
    print_summary(run(variant(status="built", validation_data="random"), interrupted=True), "out")
    out = capsys.readouterr().out
    assert "no matching GPU ran the engine" in out
    assert "random inputs" in out
    assert "was interrupted" in out


def test_the_summary_ends_with_where_the_results_are_and_what_to_do(capsys):
    def ending(*variants, **facts):
        print_summary(run(*variants, run_id="1", **facts), "my out/")
        return capsys.readouterr().out.split("\n\n")[-1].splitlines()

    assert ending(variant()) == [
        "Output:    my out",
        "Releases:  my out/models, such as my out/models/resnet/cpu/fp32",
        "Report:    my out/runs/1/report.html",
        "Next:      `convert-fleet verify 'my out'` tries the releases on this machine.",
    ]
    assert "--no-strict" in ending(variant(status="built"))[-1]
    assert ending(variant(status="failed"), interrupted=True) == [
        "Output:    my out",
        "Next:      Run again. Finished stages are cached.",
    ]


def test_4000_variants_fit_a_screen_unless_all_are_asked_for(capsys):
    report = fleet()
    print_summary(report, "out")
    out = capsys.readouterr().out
    assert len(out.splitlines()) < 29
    assert out.index("model-0007/cpu/fp16") < out.index("and 1,994 more")
    print_summary(report, "out", everything=True)
    assert len(re.findall(r"(?m)^model-\d+ ", capsys.readouterr().out)) == 4000


def test_a_long_error_keeps_its_cause_and_its_remedy(capsys):
    print_summary(run(variant(status="failed", error="cause\n" + "detail\n" * 500 + "remedy")), "out")
    out = capsys.readouterr().out
    assert "  cause\n" in out and "  remedy\n" in out and "490 more lines" in out


@pytest.mark.parametrize("stream_type", [io.StringIO, Terminal])
def test_users_text_is_neither_markup_nor_an_escape(monkeypatch, stream_type):
    stream = stream_type()
    monkeypatch.setattr("sys.stdout", stream)
    monkeypatch.setattr("sys.stderr", stream)
    row = variant(HOSTILE, status="failed", error=HOSTILE, warnings=[HOSTILE])
    with Progress(1) as progress:
        progress.stage_started(HOSTILE)
        progress.variant_ended(row)
        progress.note(HOSTILE)
    print_summary(run(row), HOSTILE)
    text = stream.getvalue()
    assert "[bold]<img" in text and r"\x1b]0;title" in text
    assert not {"\x07", "\x9b", "\u202e"} & set(text)
    assert ("\x1b[" in text) == stream.isatty()


@given(st.text(st.characters()))
def test_printable_text_is_printable(text):
    assert printable(text).isprintable()


def test_a_job_log_gets_a_line_for_each_piece_of_work_and_none_for_the_cache(capsys):
    with Progress(2) as progress:
        progress.stage_ended("fetch resnet", stage("fetch", "cached"))
        progress.stage_started("export resnet")
        progress.stage_ended("export resnet", stage(wall_s=61, node="n1", attempts=2))
        progress.variant_ended(variant(status="rejected", error="Cosine 0.5.\nMore."))
    out, err = capsys.readouterr()
    assert [line.partition(" ")[2] for line in err.splitlines()] == [
        "started export resnet",
        "ran export resnet in 1m 01s on n1, 2 attempts",
        "[1/2] rejected resnet/cpu/fp32: Cosine 0.5.",
    ]
    assert out == ""


def test_a_terminal_shows_what_is_running(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with Progress(3) as progress:
        for index in range(10):
            progress.stage_started(f"export m{index}")
        progress.variant_ended(variant())
    shown = terminal.getvalue()
    assert "1/3 variants" in shown and "export m0" in shown and "and 2 more" in shown
    assert "started" not in shown
