"""Hand-written graphs with a cache. Every earlier token moves their logits."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from pipeline.core.signature import DimRange, Signature, TensorSpec
from tests.support.backend_graphs import graph, normal

VOCABULARY, CONTEXT = 257, 48

_IDS = TensorSpec("input_ids", "int64", ("batch", "new"), (0, VOCABULARY - 1))
_BATCH, _ONE = DimRange(1, 2, 3), DimRange(1, 1, 1)
PROMPT = {"batch": _BATCH, "new": DimRange(1, 4, 16), "past": DimRange(0, 0, 0)}
STEP = {"batch": _BATCH, "new": _ONE, "past": DimRange(1, 8, CONTEXT - 1)}

_KEYS = """
    rows = Gather(table, input_ids)
    keys = Unsqueeze(rows, one)
"""
_LOGITS = """
    total = ReduceSum<keepdims=0>({seen}, two)
    state = Add(rows, total)
    logits = MatMul(state, head)
"""


def _graph(inputs, outputs, body):
    def typed(name, dtype, shape):
        axes = ", ".join(str(axis).replace(" + ", "_") for axis in shape)
        return f'{dtype.replace("32", "")}[{axes}] "{name}"'

    takes = ", ".join(typed(spec.name, spec.dtype, spec.shape) for spec in inputs)
    gives = ", ".join(typed(name, "float", shape) for name, shape in outputs.items())
    weights = {"table": normal(VOCABULARY, 8), "head": normal(8, VOCABULARY), "one": [1], "two": [2]}
    used = {name: np.asarray(value) for name, value in weights.items() if name in body}
    return graph(f"g ({takes}) => ({gives}) {{ {body} }}", **used)


def _cached(name, length):
    return TensorSpec(f"past_key_values.0.{name}", "float32", ("batch", 1, length, 8))


def toy_decoder():
    """The graph and its signature, by the graph's name."""
    inputs = (_IDS, _cached("key", "past"))
    outputs = {"logits": ("batch", "new", VOCABULARY), "present.0.key": ("batch", 1, "past + new", 8)}
    body = _KEYS + '"present.0.key" = Concat<axis=2>("past_key_values.0.key", keys)'
    model = _graph(inputs, outputs, body + _LOGITS.format(seen='"present.0.key"'))
    return {"model": (model, Signature(inputs, (PROMPT, STEP)))}


def toy_encoder_decoder():
    source, states = {"batch": _BATCH, "source": DimRange(1, 4, 16)}, ("batch", "source", 8)
    logits = {"logits": ("batch", "new", VOCABULARY)}
    reads = (TensorSpec("input_ids", "int64", ("batch", "source")),)
    starts = (_IDS, TensorSpec("encoder_hidden_states", "float32", states))
    steps = (_IDS, _cached("decoder.key", "past"), _cached("encoder.key", "source"))
    encoder = _graph(reads, {"last_hidden_state": states}, "last_hidden_state = Gather(table, input_ids)")
    first = _graph(
        starts,
        logits
        | {
            "present.0.decoder.key": ("batch", 1, "new", 8),
            "present.0.encoder.key": ("batch", 1, "source", 8),
        },
        _KEYS
        + """"present.0.decoder.key" = Identity(keys)
        "present.0.encoder.key" = Unsqueeze(encoder_hidden_states, one)"""
        + _LOGITS.format(seen='"present.0.encoder.key"'),
    )
    step = _graph(
        steps,
        logits | {"present.0.decoder.key": ("batch", 1, "past + new", 8)},
        _KEYS
        + """"present.0.decoder.key" = Concat<axis=2>("past_key_values.0.decoder.key", keys)
        both = Concat<axis=2>("past_key_values.0.encoder.key", "present.0.decoder.key")"""
        + _LOGITS.format(seen="both"),
    )
    return {
        "encoder_model": (encoder, Signature(reads, (source,))),
        "decoder_model": (first, Signature(starts, (source | {"new": DimRange(1, 2, 4)},))),
        "decoder_with_past_model": (step, Signature(steps, (source | STEP,))),
    }


def on_the_cpu(graphs):
    from pipeline.runtime.generation.sequences import Generator  # a bare GPU machine imports this file too

    def run_of(model):
        evaluator = ReferenceEvaluator(model)
        return lambda inputs: dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    signatures = {name: signature for name, (_, signature) in graphs.items()}
    return Generator(signatures, {name: run_of(model) for name, (model, _) in graphs.items()})


def fed(generator, source=None):
    """The logits of a prompt and of five steps after it."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(2, 8))
    with generator.start(source and {"input_ids": np.array(source)}, capacity=8) as sequences:
        first = sequences.feed(tokens[:, :3], last_only=True)
        return np.concatenate([first, sequences.feed(tokens[:, 3:])], axis=1)
