"""The log of a rejected variant. No stage failed, so it holds what was measured, and then the verdict."""

from collections.abc import Iterator

import msgspec

from pipeline.conversion.attempt import Attempt, Order, Stop
from pipeline.runtime.judging.figures import Metrics


def rejection_log(order: Order, attempt: Attempt, stop: Stop) -> str:
    generates = bool(attempt.prepared and attempt.prepared.recorded)
    lines = [f"Tolerance: {_listed(order.limits(generates=generates))}"] if attempt.graphs else []
    for name, made in attempt.graphs.items():
        if made.measured:
            where = made.measured.validated_on or "a CPU, emulated"
            lines += _figures(f"The {name} graph, on {where}:", made.measured.metrics)
    if (whole := attempt.task or attempt.streamed) and whole.info:
        lines += _figures("The whole model:", whole.info.metrics)
    if attempt.score:
        lines.append(f"Task score: {_listed(attempt.score)}")
    return "\n".join([*lines, "", f"Rejected in {stop.stage}: {stop.message}", ""])


def _figures(title: str, metrics: Metrics) -> Iterator[str]:
    yield title
    cases = {f"{case} shape": outputs for case, outputs in metrics.shapes.items()}
    for case, outputs in {"validation set": metrics.outputs, **cases}.items():
        yield from (f"  {name}, {case}: {_listed(figures)}" for name, figures in outputs.items())


def _listed(record: object) -> str:
    known = ((name, value) for name, value in msgspec.to_builtins(record).items() if value is not None)
    return ", ".join(
        f"{name} {value:.6g}" if type(value) is float else f"{name} {value}" for name, value in known
    )
