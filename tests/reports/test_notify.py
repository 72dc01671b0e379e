import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pipeline.reports.notify import notify
from pipeline.zoo.schema import Notify
from tests.support.reports import fleet, run, variant
from tests.support.webhook import listening


@pytest.fixture
def webhook(monkeypatch):
    monkeypatch.setattr("pipeline.reports.notify.RETRY_PAUSES_S", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with listening() as server:
        server.zoo = Notify(webhook=server.url)
        yield server


def test_the_webhook_gets_a_bounded_summary_after_passing_faults(webhook, capsys):
    webhook.answers += [503, None, 200]
    notify(fleet(), webhook.zoo, {})
    body = webhook.bodies[2]
    assert (body["ok"], body["variants"]["unschedulable"]) == (False, 2000)
    assert [(each["status"], each["count"]) for each in body["problems"]] == [
        ("failed", 2),
        ("unschedulable", 2000),
    ]
    assert "Bad key." in body["text"]
    assert len(json.dumps(body)) < 5000
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("answers", "interrupted", "said"),
    [
        ([404], False, "HTTP 404"),
        ([302], False, "HTTP 302"),
        ([None] * 3, False, "ConnectionError"),
        ([503], True, "HTTP 503"),
    ],
)
def test_a_failed_delivery_is_a_warning_without_the_url(webhook, capsys, answers, interrupted, said):
    webhook.answers += answers
    notify(run(variant(), interrupted=interrupted), webhook.zoo, {}, may_linger=not interrupted)
    err = capsys.readouterr().err
    assert said in err and "s3cret" not in err and "127.0.0.1" not in err
    assert len(webhook.bodies) == len(answers)


def test_the_prometheus_file_parses_and_counts_every_status(tmp_path):
    path = tmp_path / "metrics" / "fleet.prom"
    notify(run(variant(), variant("b", status="failed")), Notify(prometheus=str(path)), {})
    families = text_string_to_metric_families(path.read_text())
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["convert_fleet_run_ok",] == 0
    assert values["convert_fleet_run_duration_seconds",] == 75
    assert (values["convert_fleet_variants", "failed"], values["convert_fleet_variants", "rejected"]) == (
        1,
        0,
    )


def test_an_unwritable_prometheus_file_does_not_stop_the_webhook(webhook, tmp_path, capsys):
    (tmp_path / "file").touch()
    webhook.answers.append(204)
    notify(run(), Notify(webhook=webhook.zoo.webhook, prometheus=str(tmp_path / "file" / "x.prom")), {})
    assert "Prometheus file was not written" in capsys.readouterr().err
    assert len(webhook.bodies) == 1
