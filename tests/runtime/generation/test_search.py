"""The loop against transformers' own `generate`, with PyTorch's modules standing where the graphs would."""

import numpy as np
import pytest
import torch
import transformers as tf

from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.core.tasks import ENCODER, FIRST_DECODER, ONLY_GRAPH, STEP_DECODER, Decoding
from pipeline.runtime.generation.choosing import Chooser, Sampling
from pipeline.runtime.generation.options import in_language
from pipeline.runtime.generation.search import generate_tokens
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.generation.settings import decoding_of

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

VOCABULARY, NEW = 24, 14  # so few tokens that every rule comes into play
PROMPTS = [[5, 9, 3, 9, 3, 7, 11, 4, 5], [8], [6, 6, 2, 13]]
IDS = TensorSpec("input_ids", "int64", ("batch", "new"))
PARTS = ("key", "value")


def profiles(batch):
    prompt = {"batch": batch, "new": DimRange(1, 2, 6), "past": DimRange(0, 0, 0)}
    return prompt, {"batch": batch, "new": DimRange(1, 1, 1), "past": DimRange(1, 2, 39)}


def pasts(kind="", length="past"):
    return [TensorSpec(f"past_key_values.0.{kind}{p}", "float32", ("batch", 2, length, 8)) for p in PARTS]


def cache_of(tensors, kind=""):
    cache = tf.DynamicCache()
    if f"past_key_values.0.{kind}key" in tensors:
        cache.update(*(tensors.pop(f"past_key_values.0.{kind}{part}") for part in PARTS), 0)
    return cache


def presents(cache, kind=""):
    return {f"present.0.{kind}key": cache.layers[0].keys, f"present.0.{kind}value": cache.layers[0].values}


def on_arrays(function):
    @torch.no_grad()
    def run(inputs):
        outputs = function({name: torch.tensor(array) for name, array in inputs.items()})
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return run


def decoder_of(model, batch):
    def run(tensors):
        cache = cache_of(tensors)
        return {"logits": model(**tensors, past_key_values=cache).logits} | presents(cache)

    mask = TensorSpec("attention_mask", "int64", ("batch", "past + new"))
    inputs = (IDS, mask, TensorSpec("position_ids", "int64", IDS.shape), *pasts())
    return Generator({ONLY_GRAPH: Signature(inputs, profiles(batch))}, {ONLY_GRAPH: on_arrays(run)})


def encoder_decoder_of(model, source):
    def decode(tensors):
        own, cross = cache_of(tensors, "decoder."), cache_of(tensors, "encoder.")
        states = tensors.get("encoder_hidden_states")
        if states is None:  # its values are not read
            states = torch.zeros(len(tensors["input_ids"]), cross.get_seq_length(), 16)
        logits = model(
            decoder_input_ids=tensors["input_ids"],
            encoder_outputs=tf.modeling_outputs.BaseModelOutput(states),
            attention_mask=tensors.get("encoder_attention_mask"),
            past_key_values=tf.EncoderDecoderCache(own, cross),
        ).logits
        return {"logits": logits} | presents(own, "decoder.") | presents(cross, "encoder.")

    def encode(tensors):
        return {"last_hidden_state": model.get_encoder()(**tensors).last_hidden_state}

    prompt, step = profiles(DimRange(1, 1, 4))
    reads = tuple(TensorSpec(name, a.dtype.name, ("batch", *a.shape[1:])) for name, a in source.items())
    masks = [TensorSpec("encoder_attention_mask", "int64", s.shape) for s in reads if "mask" in s.name]
    states = TensorSpec("encoder_hidden_states", "float32", ("batch", 9, 16))
    signatures = {
        ENCODER: Signature(reads, (prompt,)),
        FIRST_DECODER: Signature((IDS, states, *masks), (prompt,)),
        STEP_DECODER: Signature((IDS, *masks, *pasts("decoder."), *pasts("encoder.", 9)), (step,)),
    }
    runs = {ENCODER: encode, FIRST_DECODER: decode, STEP_DECODER: decode}
    return Generator(signatures, {name: on_arrays(run) for name, run in runs.items()})


def built(auto_class, model_type, **settings):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return auto_class.from_config(tf.AutoConfig.for_model(model_type, **tokens, **settings)).eval()


def seq2seq(auto_class, model_type, **settings):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    return built(
        auto_class, model_type, d_model=16, init_std=0.5, decoder_start_token_id=1, **both, **settings
    )


@pytest.fixture(scope="module")
def gpt():
    return built(tf.AutoModelForCausalLM, "gpt2", n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)


def transformers_tokens(model, settings, prompt):
    model.generation_config = tf.GenerationConfig(pad_token_id=0, **settings)
    ids = torch.tensor([prompt])
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, do_sample=False)
    return made[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def rules_that_bite(plain):
    """Settings that aim at the tokens which the model makes without any."""
    first, longest = [row[0] for row in plain], plain[0]
    return [
        {"eos_token_id": [longest[3], plain[1][2]]},
        {"eos_token_id": first, "min_length": 12},
        {"eos_token_id": first, "min_new_tokens": 3, "min_length": 0},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [longest[1:3], [plain[2][1]]]},
        {"forced_bos_token_id": 20, "begin_suppress_tokens": first + plain[1][1:2]},
        {"forced_eos_token_id": 21},
        {"suppress_tokens": first},
    ]


def assert_every_rule_is_followed(model, generator, prompts, **always):
    plain = [transformers_tokens(model, always, prompt) for prompt in PROMPTS]
    for rule in [{}, *rules_that_bite(plain)]:
        expected = [transformers_tokens(model, always | rule, prompt) for prompt in PROMPTS]
        assert (expected != plain) == bool(rule), rule
        decoding = decoding_of(model.generation_config.to_dict(), has_encoder=generator.has_encoder)
        assert generate_tokens(generator, decoding, prompts, NEW) == expected, rule


def test_a_padded_batch_with_a_prompt_in_pieces_gives_what_transformers_gives_for_each_alone(gpt):
    assert_every_rule_is_followed(gpt, decoder_of(gpt, DimRange(1, 1, 4)), PROMPTS)


def test_a_batch_that_is_too_small_is_filled(gpt):
    expected = [transformers_tokens(gpt, {}, prompt) for prompt in PROMPTS]
    assert generate_tokens(decoder_of(gpt, DimRange(4, 4, 4)), Decoding(), PROMPTS, NEW) == expected


def test_an_encoder_decoder_gives_what_transformers_gives():
    bart = seq2seq(tf.AutoModelForSeq2SeqLM, "bart")
    ids = np.array([np.pad(prompt, (0, 9 - len(prompt))) for prompt in PROMPTS])
    source = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}
    assert_every_rule_is_followed(bart, encoder_decoder_of(bart, source), source, decoder_start_token_id=1)


MULTILINGUAL = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 16, "<|de|>": 17, "<|fr|>": 18, "<|es|>": 19},
    "task_to_id": {"translate": 20, "transcribe": 21},
}


@pytest.mark.parametrize(
    ("settings", "language"),
    [
        (MULTILINGUAL | {"forced_decoder_ids": [[1, None], [2, 21]]}, None),
        (MULTILINGUAL | {"forced_decoder_ids": [[1, 17], [2, 20], [3, 23]]}, None),
        (MULTILINGUAL | {"task": "translate"}, None),
        (MULTILINGUAL | {"language": "fr"}, None),
        (MULTILINGUAL, None),
        (MULTILINGUAL, "de"),
        ({"is_multilingual": False, "forced_decoder_ids": [[1, 23]]}, None),
    ],
)
def test_whisper_starts_as_in_transformers(settings, language):
    whisper = seq2seq(tf.AutoModelForSpeechSeq2Seq, "whisper", num_mel_bins=4, max_source_positions=9)
    whisper.generation_config = config = tf.GenerationConfig(
        decoder_start_token_id=1,
        eos_token_id=2,
        pad_token_id=2,
        suppress_tokens=[2, 5],
        begin_suppress_tokens=[7],
    )
    for key, value in (settings | {"no_timestamps_token_id": 23}).items():
        setattr(config, key, value)
    source = {"input_features": np.random.default_rng(0).normal(0, 3, (3, 4, 18)).astype(np.float32)}
    decoding = in_language(decoding_of(config.to_dict(), has_encoder=True), language)
    made = generate_tokens(encoder_decoder_of(whisper, source), decoding, source, 6)
    assert (
        made
        == whisper.generate(
            torch.tensor(source["input_features"]), max_new_tokens=6, language=language
        ).tolist()
    )


def test_settings_that_are_not_carried_out_are_listed():
    config = tf.GenerationConfig(num_beams=4, guidance_scale=1.0, stop_strings=["."], length_penalty=2.0)
    assert decoding_of(config.to_dict()).ignored == ("num_beams", "stop_strings")


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        (Sampling(0.5), [tf.TemperatureLogitsWarper(0.5)]),
        (Sampling(top_k=3), [tf.TopKLogitsWarper(3)]),
        (
            Sampling(2.0, 5, 0.7),
            [tf.TemperatureLogitsWarper(2.0), tf.TopKLogitsWarper(5), tf.TopPLogitsWarper(0.7)],
        ),
    ],
)
def test_draws_have_the_distribution_that_transformers_draws_from(sampling, warpers):
    scores, random = np.array([0.1, 2, -np.inf, 1, 1.5, -1, 0.5], np.float32), np.random.default_rng(0)
    expected = tf.LogitsProcessorList(warpers)(None, torch.tensor(scores[None])).softmax(1)[0].numpy()
    counts = np.bincount([sampling.draw(scores, random) for _ in range(4000)], minlength=len(scores))
    np.testing.assert_allclose(counts / 4000, expected, atol=0.025)
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_overflowed_choose_no_token(value):
    chooser = Chooser(Decoding(), [1], [], last=None, sampling=None, number=0)
    with pytest.raises(ModelError, match="not finite after 1 tokens"):
        chooser.choose(np.array([0, value, 1]))
