"""A run's summary for a webhook and for Prometheus. A failure to deliver it is only a warning."""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core import wording
from pipeline.core.errors import FleetError
from pipeline.reports.rows import RunReport
from pipeline.reports.run_files import run_facts
from pipeline.reports.views import attention, headlines
from pipeline.reports.views.terminal import line, show
from pipeline.store import open_store
from pipeline.zoo.schema import Bucket, Notify

MAX_PROBLEMS = 20
MAX_NAMES = 20
MAX_CHAT_LINES = 5  # of each kind
TIMEOUT_S = 10.0
RETRY_PAUSES_S = (1.0, 4.0)
MAX_ERROR_CHARACTERS = 2000


def notify(
    report: RunReport,
    notify: Notify,
    buckets: Mapping[str, Bucket],
    error: str | None = None,
    *,
    may_linger: bool = True,
) -> None:
    """`error` is why the run could not start or go on. Its report is then empty.

    The webhook is tried only once, unless the run `may_linger`.
    """

    def write_metrics(location: str) -> None:
        folder, _, name = location.rpartition("/")
        try:
            open_store(folder or "/", buckets).write(name, prometheus_text(report, error))
        except (FleetError, OSError) as failure:
            _warn(f"the Prometheus file was not written: {failure}")

    # Side by side, since either may be waiting for a server that is gone.
    writing = threading.Thread(target=write_metrics, args=(notify.prometheus,), daemon=True)
    if notify.prometheus:
        writing.start()
    if notify.webhook:
        payload = _failure_payload(report, error) if error else webhook_payload(report)
        pauses = RETRY_PAUSES_S if may_linger else ()
        if failure := _deliver(notify.webhook, payload, pauses):
            _warn(f"the webhook was not delivered: {failure}. Check notify.webhook in the zoo.")
    if notify.prometheus:
        writing.join()


def webhook_payload(report: RunReport) -> dict[str, Any]:
    problems = attention.problems(report)[:MAX_PROBLEMS]
    lines = [headlines.headline(report)]
    alarms = attention.alarms(report)
    lines += [_chat_line(concern) for concern in (*alarms[:MAX_CHAT_LINES], *problems[:MAX_CHAT_LINES])]
    text = _for_chat("\n".join(lines))
    listed = [
        {
            "status": problem.kind,
            "stage": problem.stage,
            "error": wording.shorten(problem.text, MAX_ERROR_CHARACTERS),
            "count": len(problem.variants),
            "variants": [str(variant) for variant in problem.variants[:MAX_NAMES]],
        }
        for problem in problems
    ]
    deployed = [
        {"variant": str(row.variant), "error": row.deployed_error}
        for row in report.deployed_failing[:MAX_NAMES]
    ]
    return {"text": text, **run_facts(report), "problems": listed, "deployed": deployed, "error": None}


def _failure_payload(report: RunReport, error: str) -> dict[str, Any]:
    error = wording.shorten(error, MAX_ERROR_CHARACTERS)
    lines = [f"The run of {report.zoo} ended with an error.", *error.splitlines()[:MAX_CHAT_LINES]]
    text = _for_chat("\n".join(lines))
    return webhook_payload(report) | {"text": text, "run_id": None, "ok": False, "error": error}


def _for_chat(text: str) -> str:
    """Chat services show `text`, and read <...> in it as a link or a mention."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _chat_line(concern: attention.Concern) -> str:
    parts = (concern.title, wording.some_of(concern.variants, 3), wording.first_line(concern.text))
    return ": ".join(filter(None, parts))


def prometheus_text(report: RunReport, error: str | None = None) -> bytes:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"convert_fleet_{name}", meaning, labels, registry=registry)

    gauge("run_ok", "1 if the run finished and published every variant.").set(report.ok and not error)
    gauge("run_error", "1 if the run could not start or go on.").set(bool(error))
    gauge("run_interrupted", "1 if the run was interrupted.").set(report.interrupted)
    gauge("run_finished_timestamp_seconds", "When the run ended.").set(report.finished_at)
    gauge("run_duration_seconds", "How long the run took.").set(report.wall_s)
    if error:  # a zero would say that the releases were judged
        return generate_latest(registry)
    gauge("deployed_failing", "Current releases that no longer pass.").set(len(report.deployed_failing))
    gauge("run_warnings", "Warnings about the run itself, such as vanished models.").set(len(report.warnings))
    gauge("cache_saved_seconds", "What the cached stages once cost.").set(report.saved_s)
    gauge("gpu_held_seconds", "For how long GPUs were reserved.").set(report.gpu_seconds_held)
    gauge("gpu_used_seconds", "For how long stages ran on GPUs.").set(report.gpu_seconds_used)
    variants = gauge("variants", "Variants by status.", "status")
    for status, count in report.status_counts.items():
        variants.labels(status).set(count)
    stages = gauge("stages", "Stages by outcome.", "outcome")
    for outcome, count in report.outcome_counts.items():
        stages.labels(outcome).set(count)
    return generate_latest(registry)


def _deliver(url: str, payload: dict[str, Any], pauses: Sequence[float]) -> str | None:
    """Why the POST failed, if it did. The URL is a secret, and an exception's text would quote it."""
    import requests

    failure = None
    for pause in (0.0, *pauses):
        time.sleep(pause)
        try:
            # A redirect would turn the POST into a GET, which succeeds and delivers nothing.
            with requests.post(
                url, json=payload, timeout=TIMEOUT_S, allow_redirects=False, stream=True
            ) as answer:
                status = answer.status_code
        except (requests.ConnectionError, requests.Timeout) as error:
            failure = type(error).__name__
            continue
        except (requests.RequestException, ValueError) as error:
            return type(error).__name__
        failure = None if 200 <= status < 300 else f"HTTP {status}"
        if status != 429 and status < 500:
            break
    return failure


def _warn(text: str) -> None:
    show([line(f"warning: {text}", "yellow")], sys.stderr)
