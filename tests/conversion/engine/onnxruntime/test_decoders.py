"""A decoder's fused graph computes what the plain one does, in our runner and in onnxruntime-genai."""

import json
import shutil
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from pipeline.conversion.checkpoint.steps import describe, open_checkpoint
from pipeline.conversion.engine.genai_stage import CONFIG_FILE, ConfigureGenai
from pipeline.conversion.graph.edit import bypass
from pipeline.conversion.graph.queries import nodes_of, only_consumer
from pipeline.conversion.graph.steps import export, rewrite
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.graph.storage import load_graph, save_graph
from pipeline.runtime.runners.array_cache import ArrayCache
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.runtime.runners.registry import get_backend
from pipeline.runtime.runners.shared_cache import SHARES_BUFFER, SharedCache
from tests.support.generation import TEXTS, byte_tokenizer, save_decoder
from tests.support.graphs import ops, run, specialized
from tests.support.models import zoo_model
from tests.support.stages import LocalStages

FUSED, UNFUSED = "mistral", "gpt2"
SETTINGS = {FUSED: {"num_hidden_layers": 2}, UNFUSED: {"num_hidden_layers": 1, "hidden_size": 48}}
TOKENS = np.random.default_rng(0).integers(1, 256, (3, 12))
MASK = (np.arange(12) >= np.array([[0], [2], [5]])).astype(np.int64)


class Decoder(NamedTuple):
    module: torch.nn.Module
    described: object
    folder: object  # signature/, assets/ and the cleaned graph

    def generator(self, run):
        return Generator({"model": Signature.load(self.folder / "signature")}, {"model": run})


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """The fused one has shared heads, rotary positions and a window of 4. The other's heads are 12 wide."""
    stages = LocalStages(tmp_path_factory.mktemp("stages"))

    async def cleaned(steps, model):
        opened = await open_checkpoint(steps, model)
        described = await describe(steps, model, opened)
        folders = map(described.artifact.subfolder, ("signature", "architecture"))
        exported = await export(steps, model, opened, *folders)
        return described, await rewrite(steps, model, exported.artifact)

    @cache
    def make(name):
        module = save_decoder(source := tmp_path_factory.mktemp(name), name, **SETTINGS[name])
        described, graph = stages.recipe(cleaned, zoo_model(source, task="generate"))
        return Decoder(module, described, stages.folder(described.artifact | graph.artifact))

    return make


def lowered(decoder, folder):
    save_graph(specialized(load_graph(decoder.folder), "onnxruntime")[0], folder)
    return folder


def logits_of(generator, prompt=6):
    with generator.start(capacity=20) as sequences:
        pieces = [slice(prompt), *(slice(at, at + 1) for at in range(prompt, 12))]
        return np.concatenate([sequences.feed(TOKENS[:, at], MASK[:, at]) for at in pieces], axis=1)


def test_each_layer_becomes_a_few_operators(decoder):
    model, _ = specialized(load_graph(decoder(FUSED).folder), "onnxruntime")
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    expected = {"GroupQueryAttention": 2, "RotaryEmbedding": 4, "SkipSimplifiedLayerNormalization": 4}
    expected |= {"MatMul": 2 * 4 + 1, "Softmax": 0, "Transpose": 0}
    assert {kind: ops(model)[kind] for kind in expected} == expected


@pytest.mark.parametrize(("name", "kind"), [(FUSED, SharedCache), (UNFUSED, ArrayCache)])
@pytest.mark.parametrize("prompt", [1, 6])
def test_padded_rows_get_the_logits_of_pytorch(decoder, tmp_path, name, kind, prompt):
    session = get_backend("onnxruntime").open(lowered(made := decoder(name), tmp_path), threads=2)
    assert isinstance(session.new_cache(4), kind)
    given = {"input_ids": TOKENS, "attention_mask": MASK, "position_ids": np.maximum(MASK.cumsum(1) - 1, 0)}
    with torch.no_grad():
        true = made.module(**{key: torch.tensor(array) for key, array in given.items()}).logits.numpy()
    for runner in (session, session.__call__):  # the second keeps no cache
        np.testing.assert_allclose(logits_of(made.generator(runner), prompt), true, atol=2e-5)


def test_caches_of_one_session_are_apart_and_logits_outlive_them(decoder, tmp_path):
    generator = decoder(FUSED).generator(Session(lowered(decoder(FUSED), tmp_path)))
    with generator.start() as one, generator.start() as other:
        kept = [(one.feed(TOKENS[:1, [at]]), other.feed(TOKENS[1:, [at]])) for at in range(4)]
    with generator.start() as alone:
        expected = alone.feed(TOKENS[:, :4])
    np.testing.assert_allclose(np.hstack([np.vstack(pair) for pair in kept]), expected, atol=2e-5)


def test_a_full_cache_is_an_error(decoder, tmp_path):
    session = Session(lowered(decoder(FUSED), tmp_path))
    with pytest.raises(ModelError, match="12 tokens do not fit in a cache of 4"):
        session.new_cache(4).extend(session, {"attention_mask": MASK}, last_only=True)


def show_later_tokens(model):
    for node in nodes_of(model, "LessOrEqual"):
        node.replace_input_with(0, node.inputs[1])


def keep_results_of_padding(model):
    for softmax in nodes_of(model, "Softmax"):
        result = only_consumer(softmax.outputs[0]).outputs[0]
        bypass(only_consumer(result), result)


@pytest.mark.parametrize("change", [show_later_tokens, keep_results_of_padding])
def test_attention_that_is_not_causal_throughout_is_left(decoder, change):
    change(model := load_graph(decoder(FUSED).folder))
    after, counts = specialized(model, "onnxruntime")
    assert not counts["fuse_cached_attention"] and SHARES_BUFFER not in after.metadata_props
    inputs = {value.name: np.zeros((3, 2, 0, 16), np.float32) for value in model.graph.inputs}
    inputs |= {"input_ids": TOKENS, "attention_mask": MASK, "position_ids": MASK.cumsum(1)}
    np.testing.assert_allclose(run(after, **inputs)[0], run(model, **inputs)[0], atol=2e-5)


@pytest.mark.parametrize("name", [FUSED, UNFUSED])
def test_genai_generates_the_tokens_of_transformers(decoder, stages, tmp_path, name):
    import onnxruntime_genai as genai  # conftest.py has turned its telemetry off

    made = decoder(name)
    folder, described = lowered(made, tmp_path / "release"), made.described.info
    stage = ConfigureGenai(stages.add(folder), stages.add(made.folder / "signature"), described.task.decoding)
    shutil.copy(stages.folder(stages.call(stage)) / CONFIG_FILE, folder)
    shutil.copytree(made.folder / "assets", folder / "assets")
    assert json.loads((folder / CONFIG_FILE).read_text())["search"][SHARES_BUFFER] == (name == FUSED)

    model = genai.Model(str(folder))
    prompt = genai.Tokenizer(model).encode(TEXTS[0]).tolist()
    assert prompt == byte_tokenizer().encode(TEXTS[0])
    [true] = made.module.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False).tolist()
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    for _ in true[len(prompt) :]:
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == true
