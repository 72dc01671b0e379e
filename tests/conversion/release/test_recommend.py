import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.conversion.release.recommend import GAIN_WORTH_A_CHANGE, Candidate, choose
from pipeline.runtime.recommendation import Recommendation

SIZES = {"fp32": 400, "fp16": 200, "bf16": 200, "int8": 100}


def timed(**speedups):
    return [Candidate(name, SIZES[name], 1 / speedup, speedup) for name, speedup in speedups.items()]


def built(*names):
    return [Candidate(name, SIZES[name]) for name in names]


@pytest.mark.parametrize(
    ("candidates", "chosen", "reason"),
    [
        (timed(fp32=1, fp16=2, int8=3), "int8", "1.5 times the speed of fp16"),
        (timed(fp32=1, int8=0.5), "fp32", "2.0 times the speed of int8"),
        (timed(fp32=1, int8=0.97), "int8", "About as fast as fp32, and smaller"),
        (timed(bf16=2.05, fp16=2), "fp16", "About as fast as bf16, and rounds no more"),
        (built("fp32", "fp16", "int8"), "int8", "The smallest, as none has run: 50% of the size of fp16"),
        (built("bf16", "fp16"), "fp16", "about as small as bf16"),
        (timed(fp32=1) + built("int8"), "fp32", "has run"),
        (built("fp32"), "fp32", "The only variant that passes"),
        # A slow node timed int8's latency, and it was timed in turns with fp32 too.
        ([Candidate("fp32", 400, 1, 1), Candidate("int8", 100, 5, 2)], "int8", "2.0 times"),
        ([Candidate("fp32", 400, 3, 1), Candidate("int8", 100, 1, None)], "int8", "3.0 times"),
    ],
)
def test_it_is_the_fastest_or_else_the_smallest(candidates, chosen, reason):
    for order in (candidates, candidates[::-1]):
        precision, said = choose(order, None)
        assert precision == chosen and reason in said


def after(last, candidates):
    return Recommendation(*choose(candidates, last), speedups={c.precision: c.speedup for c in candidates})


noise = st.floats(0.96, 1.04)


@given(st.floats(0.3, 3), st.floats(0.3, 3), st.lists(st.tuples(noise, noise), min_size=2, max_size=12))
def test_noise_never_flips_it_back_and_it_is_never_far_from_the_fastest(fp16, int8, nights):
    last, chosen = None, []
    for one, other in nights:
        speedups = {"fp32": 1, "fp16": fp16 * one, "int8": int8 * other}
        last = after(last, timed(**speedups))
        chosen.append(last.precision)
        assert max(speedups.values()) / speedups[last.precision] < GAIN_WORTH_A_CHANGE
    changes = [name for name, before in zip(chosen, [None, *chosen], strict=False) if name != before]
    assert len(changes) == len(set(changes))  # it never goes back to one that it left


def test_only_a_clear_gain_or_a_new_variant_changes_it():
    first = after(None, timed(fp32=1, int8=0.85))
    held = after(first, timed(fp32=1, int8=1.15))
    assert held.precision == "fp32" and "recommended before" in held.reason
    assert after(held, timed(fp32=1, int8=1.25)).precision == "int8"
    assert after(after(None, timed(fp32=1)), timed(fp32=1, int8=1.15)).precision == "int8"


@pytest.mark.parametrize(("latency_ms", "chosen"), [(0.013, "fp32"), (0.13, "int8")])
def test_a_few_microseconds_are_no_reason_to_change(latency_ms, chosen):
    last = Recommendation("fp32", "", speedups={"fp32": 1, "int8": 0.8})
    timed = [Candidate("fp32", 400, latency_ms, 1), Candidate("int8", 100, latency_ms, 1.3)]
    assert choose(timed, last)[0] == chosen
