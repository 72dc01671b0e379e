import re

from tests.support.precision import Subject, normal, parse, weights


def test_a_signal_that_drowns_in_an_offset_is_traced_to_the_layer_that_adds_it(stages):
    text = """(float[batch,32] x) => (float[batch,32] y) {
        hidden = MatMul(x, w)
        head = MatMul(hidden, small)
        y = Add(head, level)
    }"""
    proto = parse(text, w=weights(32, 32), small=weights(32, 32, seed=1) / 8, level=290.0)
    subject = Subject(stages, proto, {"x": normal(40, 32)}, tolerance={"search": False})
    lowered = subject.lower("fp16")
    assert all("signal error" in miss for miss in subject.missed(lowered, "fp16"))
    assert re.search(r"lower stage, in y \(error \+[\d.]+\)\.", subject.diagnose(lowered, "fp16"))
