"""How long one call to an artifact takes, whatever else the machine is doing."""

import time
from collections.abc import Callable, Sequence

from pipeline.core.backends import TRAITS
from pipeline.core.variants import BackendName
from pipeline.runtime.runners.protocol import Arrays

Clock = Callable[[], float]
Call = Callable[[Arrays], object]

_TURN_SECONDS = 0.002  # a quick model is called many times in a turn, so that it has the caches to itself
_SECONDS_EACH = 0.1


def clock_for(backend: BackendName) -> Clock:
    """On a CPU, the time in which this thread really runs. So the runner must have no other threads."""
    is_fine = time.thread_time() < time.thread_time()  # some sandboxes count it in steps of 10 ms
    return time.thread_time if TRAITS[backend].runs_on_cpu and is_fine else time.perf_counter


def latencies_ms(
    runners: Sequence[Call], inputs: Arrays, clock: Clock, *, is_warm: bool = False
) -> list[float]:
    """From arrays in host memory to arrays in host memory. They take turns, so all meet the same conditions.

    Each one's best turn counts, because a cold start and other work can only ever add time.
    """

    def take_turns() -> list[float]:
        return [_take_turn(runner, inputs, clock) for runner in runners]

    # A first call allocates memory and compiles kernels, which must not use up the time.
    rounds = [] if is_warm else [take_turns()]
    enough = clock() + _SECONDS_EACH * len(runners)
    rounds.append(take_turns())
    while clock() < enough:
        rounds.append(take_turns())
    return [1000 * min(turns) for turns in zip(*rounds, strict=True)]


def _take_turn(runner: Call, inputs: Arrays, clock: Clock) -> float:
    start, calls, spent = clock(), 0, 0.0
    while spent < _TURN_SECONDS:
        runner(inputs)
        calls, spent = calls + 1, clock() - start
    return spent / calls
