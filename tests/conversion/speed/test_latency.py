import time
from itertools import chain, count, cycle, groupby, repeat

import pytest

from pipeline.conversion.speed.latency import clock_for, latencies_ms


class Machine:
    """A clock that only the runners move."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def __call__(self):
        return self.now

    def runner(self, name, seconds):
        costs = iter(seconds)

        def run(inputs):
            self.calls.append(name)
            self.now += next(costs)

        return run


def test_a_cold_start_and_other_work_do_not_count():
    machine = Machine()
    runners = [
        machine.runner("compiles", chain([9.0], cycle([0.03, 0.01]))),
        machine.runner("disturbed", chain([0.05, 0.08], repeat(0.02))),
    ]
    assert latencies_ms(runners, {}, machine) == pytest.approx([10, 20])


def test_quick_runners_take_turns_of_many_calls_for_a_fraction_of_a_second():
    machine = Machine()
    runners = [machine.runner("a", repeat(1e-4)), machine.runner("b", repeat(3e-4))]
    assert latencies_ms(runners, {}, machine) == pytest.approx([0.1, 0.3])
    turns = [len(list(calls)) for _, calls in groupby(machine.calls)]
    assert len(turns) > 20 and min(turns) > 5 and machine.now < 0.25


@pytest.mark.parametrize(("is_warm", "calls"), [(False, "abab"), (True, "ab")])
def test_slow_runners_are_called_as_seldom_as_can_be(is_warm, calls):
    machine = Machine()
    runners = [machine.runner("a", repeat(2.0)), machine.runner("b", repeat(3.0))]
    assert latencies_ms(runners, {}, machine, is_warm=is_warm) == [2000, 3000]
    assert "".join(machine.calls) == calls


def test_only_work_on_the_cpu_is_timed_by_the_threads_clock_and_only_if_that_is_fine(monkeypatch):
    monkeypatch.setattr(time, "thread_time", count().__next__)
    assert clock_for("onnxruntime") is time.thread_time
    assert clock_for("tensorrt") is clock_for("vulkan") is time.perf_counter
    monkeypatch.setattr(time, "thread_time", lambda: 0.01)
    assert clock_for("onnxruntime") is time.perf_counter
