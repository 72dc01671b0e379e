"""The int8 benchmark's results, and its ratios against their targets."""

from collections.abc import Callable, Iterator
from typing import Any

Jobs = dict[str, dict[str, Any]]  # one model's results, by job

_COLUMNS = {
    "cpu_s": ".1f",
    "peak_mb": ".0f",
    "cosine": ".4f",
    "relative_error": ".4f",
    "signal_error": ".3f",
    "top1_agreement": ".3f",
    "share": ".3f",
}


def print_report(results: dict[str, Jobs]) -> None:
    print(f"{'model':13}{'job':18}" + "".join(f"{column:>15}" for column in _COLUMNS) + "  tolerance")
    for model, jobs in results.items():
        for job, result in jobs.items():
            if job != "calibration-pass":
                cells = (_cell(result.get(column), form) for column, form in _COLUMNS.items())
                print(f"{model:13}{job:18}{''.join(cells)}  {_verdict(result)}")
    print()
    for model, jobs in results.items():
        for label, figure, target, is_floor in _targets(model, jobs):
            try:
                value = figure()
            except (KeyError, ValueError):  # a job has not run, or has failed
                print(f"{model:13}{label:52}not measured")
                continue
            met = value >= target if is_floor else value <= target
            goal = f"{'>=' if is_floor else '<='} {target:<5}"
            print(f"{model:13}{label:52}{value:7.3f}  {goal} {'met' if met else 'MISSED'}")


def _cell(value: float | None, form: str) -> str:
    return f"{'-' if value is None else format(value, form):>15}"


def _verdict(result: dict[str, Any]) -> str:
    if "failed" in result:
        return f"failed: {result['failed']}"
    if "missed" not in result:
        return "-"
    built = ", engine built" if "engine_bytes" in result else ""
    return ("missed" if result["missed"] or "rejection" in result else "met") + built


def _targets(model: str, jobs: Jobs) -> Iterator[tuple[str, Callable[[], float], float, bool]]:
    """What is measured, how, its target, and whether that is a floor."""

    def best_peer(column: str, *endings: str) -> float:
        peers = (
            result
            for job, result in jobs.items()
            if job.startswith(("ort", "modelopt")) and job.endswith(endings)
        )
        return min(result[column] for result in peers if result.get(column) is not None)

    def ours(column: str, job: str = "ours") -> float:
        return jobs[job][column]

    is_resnet = model.startswith("resnet")
    yield (
        "tolerance met (1 is yes)",
        lambda: float(not ours("missed") and "rejection" not in jobs["ours"]),
        1,
        True,
    )
    yield "quantized share", lambda: ours("share"), 0.9 if is_resnet or model == "minilm" else 0.6, True
    if is_resnet:
        yield (
            "relative error / best peer's",
            lambda: ours("relative_error") / best_peer("relative_error", ""),
            0.85,
            False,
        )
    yield (
        "fastest peer's histogram CPU / ours with entropy",
        lambda: best_peer("cpu_s", "percentile", "entropy") / ours("cpu_s", "ours-entropy"),
        3,
        True,
    )
    yield (
        "calibration pass / fp32 inference",
        lambda: ours("calibration_s", "calibration-pass") / ours("inference_s", "calibration-pass"),
        2,
        False,
    )
    yield "CPU with the search / ModelOpt's", lambda: ours("cpu_s") / jobs["modelopt-max"]["cpu_s"], 1, False
    yield (
        "peak memory at 640 samples / at 64",
        lambda: ours("peak_mb", "ours@640") / ours("peak_mb"),
        1.1,
        False,
    )
    yield (
        "peak memory at 640 samples / best peer's",
        lambda: ours("peak_mb", "ours@640") / best_peer("peak_mb", "@640"),
        1,
        False,
    )
