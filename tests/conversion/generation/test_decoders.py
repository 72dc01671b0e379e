"""A decoder's graph with a cache, against transformers' own `generate`."""

import json
import math

import numpy as np
import pytest
import torch
import transformers as tf

from pipeline.conversion.checkpoint.describing import describe, task_of
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Loading, Source
from pipeline.conversion.graph.export.export_stage import Export, ExportTemplate
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.graph.storage import load_graph
from pipeline.runtime.runners.emulation import faithful_session
from pipeline.zoo.schema import Dim
from tests.support.conversion import Conversion
from tests.support.generation import POSITIONS, TEXTS, VOCABULARY, byte_tokenizer, save_decoder

GENERATE = Loading(task="generate")
# One head of keys, a window that is shorter than the texts in one layer of two, and a tied embedding.
MIXED = "gemma3_text"
STRETCHING = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
}


def converted(folder, source, *lines):
    (folder / "texts.txt").write_text("".join(f"{number}. {text}\n" for number in range(4) for text in TEXTS))
    return Conversion(folder, f"source: {source}", "task: generate", "data: texts.txt", *lines)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return save_decoder(folder / "m", MIXED, rope_parameters=STRETCHING), converted(folder, "m")


def described(folder, *dims):
    given = tuple({name: Dim(min=a, opt=b, max=c) for name, (a, b, c) in one.items()} for one in dims)
    return describe(Source(folder, loading=GENERATE), Overrides(dims=given), folder / "assets")


def graph_of(conversion, prepared):
    folder = conversion.stages.folder(prepared.rewritten)
    return faithful_session(folder, conversion.stages.root / folder.name)


def assert_generates_as(model, signature, run, texts=TEXTS):
    prompts = byte_tokenizer()(texts, padding=True, padding_side="left", return_tensors="pt")
    ids, mask = prompts.input_ids, prompts.attention_mask
    settings = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    truth = model.generate(ids, attention_mask=mask, max_new_tokens=8, **settings)
    with Generator({"model": signature}, {"model": run}).start() as sequences:
        logits = [sequences.feed(ids.numpy(), mask.numpy())[:, -1]]
        for _ in truth.logits[1:]:
            logits.append(sequences.feed(logits[-1].argmax(-1)[:, None])[:, -1])
    np.testing.assert_allclose(np.stack(logits), torch.stack(truth.logits), atol=2e-5)


def test_one_graph_takes_a_padded_prompt_and_each_step(mixed):
    model, conversion = mixed
    prepared = conversion.prepared
    assert_generates_as(model, prepared.takes, graph_of(conversion, prepared))
    assert_generates_as(model, prepared.takes, graph_of(conversion, prepared), ["a"])
    cache = [f"present.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    assert {output.name: output.shape for output in prepared.rewritten.info.outputs} == {
        "logits": ("batch", "new", VOCABULARY),
        **dict.fromkeys(cache, ("batch", 1, "past + new", 32)),
    }


def test_learned_positions_and_a_batch_of_one(tmp_path):
    model = save_decoder(tmp_path / "m", "gpt2", num_hidden_layers=1)
    conversion = converted(tmp_path, "m", "dims: {batch: 1}")
    prepared = conversion.prepared
    assert prepared.takes.inputs[3].shape == (1, 4, "past", 16)
    assert_generates_as(model, prepared.takes, graph_of(conversion, prepared), TEXTS[:1])


def test_fine_tunes_share_one_export(mixed, tmp_path):
    _, conversion = mixed
    tuned = save_decoder(tmp_path, MIXED, seed=1, rope_parameters=STRETCHING, use_cache=False)
    prepared = conversion.stages.prepare(conversion.model.model_copy(update={"source": str(tmp_path)}))
    exports = [type(stage) for stage in conversion.stages.ran if isinstance(stage, Export | ExportTemplate)]
    assert exports == [ExportTemplate]
    tuned.generation_config.use_cache = True
    assert_generates_as(tuned, prepared.takes, graph_of(conversion, prepared))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_builds_both_profiles_with_one_embedding_table(mixed, precision):
    pytest.importorskip("tensorrt_rtx")
    _, conversion = mixed
    lowered = conversion.lower("tensorrt", precision)
    weights = load_graph(conversion.stages.folder(lowered)).graph.initializers.values()
    assert [math.prod(weight.shape) for weight in weights].count(VOCABULARY * 64) == 1
    assert len(conversion.prepared.takes.profiles) == 2
    assert conversion.engine(lowered)


@pytest.mark.parametrize("model_type", ["mistral", "mixtral", "opt", "bloom", "gemma4_text"])
def test_pytorch_is_driven_like_a_graph(tmp_path, model_type):
    model, signature = save_decoder(tmp_path, model_type), described(tmp_path)
    assert_generates_as(model, signature, load_network(Source(tmp_path, loading=GENERATE), signature).run)


def test_the_description_has_profiles_settings_and_a_chat_template(tmp_path):
    save_decoder(tmp_path)
    tf.GenerationConfig(eos_token_id=[0, 7], repetition_penalty=1.2).save_pretrained(tmp_path)
    batch = DimRange(1, 1, 4)
    assert described(tmp_path, {"prompt": (16, 16, 16), "sequence": (8, 32, 48)}).profiles == (
        {"batch": batch, "new": DimRange(1, 16, 16), "past": DimRange(0, 0, 0)},
        {"batch": batch, "new": DimRange(1, 1, 1), "past": DimRange(1, 31, 47)},
    )
    decoding = task_of(Source(tmp_path, loading=GENERATE), Overrides()).decoding
    assert (decoding.end_tokens, decoding.repetition_penalty) == ((0, 7), 1.2)
    assets = tmp_path / "assets/preprocess"
    assert json.loads((assets / "generation_config.json").read_text())["eos_token_id"] == [0, 7]
    chat = [{"role": "user", "content": "Hi"}]
    assert (
        tf.AutoTokenizer.from_pretrained(assets).apply_chat_template(chat, tokenize=False)
        == "user: Hi<|end|>"
    )


def test_a_text_stops_short_of_where_rotary_frequencies_change(tmp_path):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    save_decoder(tmp_path, "phi3", original_max_position_embeddings=40, rope_parameters=rotary)
    prompt, step = described(tmp_path).profiles
    assert (prompt["new"].max, step["past"].max) == (40, 39)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([{"sequence": (1, 8, POSITIONS + 1)}], f"takes at most {POSITIONS}"),
        ([{"prompt": (1, 8, 32), "sequence": (1, 8, 16)}], "a prompt of 32 tokens in a sequence of 16"),
        ([{"past": (1, 8, 16)}], "has past, but .* Use batch, prompt and sequence"),
        ([{"batch": (1, 1, 1)}, {"batch": (2, 2, 2)}], "several profiles"),
    ],
)
def test_sizes_that_cannot_be_are_refused(tmp_path, dims, message):
    save_decoder(tmp_path)
    with pytest.raises(ModelError, match=message):
        described(tmp_path, *dims)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mamba", {}, "not just keys and values"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, "not just keys and"),
        ("openai-gpt", {}, "keeps no cache"),
    ],
)
def test_a_model_without_a_plain_cache_is_refused(tmp_path, model_type, settings, message):
    save_decoder(tmp_path, model_type, **settings)
    with pytest.raises(ModelError, match=f"{message}.* Remove `task`"):
        described(tmp_path)


def test_a_model_without_a_head_is_refused(tmp_path):
    save_decoder(tmp_path).model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="LlamaModel, which has no head that generates"):
        described(tmp_path)
