"""How long one call to an artifact takes."""

import statistics
import time

from pipeline.runtime.runners.protocol import Arrays, Runner

_WARM_UP_SECONDS = 0.05
_MEASURE_SECONDS = 0.25
_MIN_CALLS = 3
_MAX_CALLS = 200


def measure_latency_ms(runner: Runner, inputs: Arrays) -> float:
    """The median wall time from arrays in host memory to arrays in host memory."""
    # The first calls allocate memory, compile kernels and raise the GPU's clock.
    _time_calls(runner, inputs, _WARM_UP_SECONDS, at_least=1)
    return 1000 * statistics.median(_time_calls(runner, inputs, _MEASURE_SECONDS, at_least=_MIN_CALLS))


def _time_calls(runner: Runner, inputs: Arrays, seconds: float, at_least: int) -> list[float]:
    times: list[float] = []
    while len(times) < at_least or (sum(times) < seconds and len(times) < _MAX_CALLS):
        start = time.perf_counter()
        runner(inputs)
        times.append(time.perf_counter() - start)
    return times
