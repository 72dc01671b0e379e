"""The three graphs of an encoder-decoder, still in PyTorch, against transformers' own `generate`."""

from dataclasses import replace

import pytest
import torch

from pipeline.conversion.checkpoint.describing import describe_graphs, task_of
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Loading, Source
from pipeline.core.errors import ModelError
from pipeline.core.tasks import ENCODER, STEP_DECODER
from pipeline.runtime.generation.search import generate_tokens
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.preprocess.settings import load_settings
from pipeline.zoo.schema import Dim, Input
from tests.support.encoder_decoders import save_text_model, save_trocr, save_whisper
from tests.support.generation import TEXTS, byte_tokenizer


def described(folder, **dims):
    source = Source(folder / "model")
    overrides = Overrides(dims=({name: Dim(min=1, opt=2, max=most) for name, most in dims.items()},))
    task = task_of(source, overrides)
    return source, task, describe_graphs(source, overrides, task, folder / "described")


def model_and_inputs(kind, folder):
    if kind == "whisper":
        return save_whisper(folder), {"input_features": torch.randn(3, 16, 100)}
    if kind == "trocr":
        return save_trocr(folder), {"pixel_values": torch.randn(3, 3, 32, 32)}
    return save_text_model(folder, kind), byte_tokenizer()(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize("kind", ["bart", "marian", "whisper", "trocr"])
def test_the_graphs_generate_what_transformers_does(tmp_path, kind):
    model, inputs = model_and_inputs(kind, tmp_path / "model")
    source, task, signatures = described(tmp_path)
    runs = {name: load_network(replace(source, graph=name), own).run for name, own in signatures.items()}
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    tokens = generate_tokens(Generator(signatures, runs), task.decoding, arrays, 8)
    assert tokens == model.generate(**inputs, max_new_tokens=8)[:, -8:].tolist()
    assert tokens[0] != tokens[1]


def test_a_fine_tuned_whisper_may_name_its_language_in_words(tmp_path):
    settings = save_whisper(tmp_path).generation_config
    settings.language = "French"
    settings.save_pretrained(tmp_path)
    assert task_of(Source(tmp_path), Overrides()).decoding.start_tokens[:3] == (260, 263, 264)


def test_an_encoders_images_are_resized_as_its_release_does_without_pytorch(tmp_path):
    save_trocr(tmp_path / "model")
    described(tmp_path)
    assert load_settings(tmp_path / "described" / ENCODER / "assets/preprocess").backend == "pil"


def test_an_encoder_does_not_answer_for_its_pooler_or_the_decoder(tmp_path):
    save_trocr(tmp_path / "model")
    source, _, signatures = described(tmp_path)
    network = load_network(replace(source, graph=ENCODER), signatures[ENCODER])
    own = [name for name, weight in network.model.named_parameters() if id(weight) not in network.elsewhere]
    assert own and all(name.startswith("encoder.") and "pooler" not in name for name in own)


def test_dims_set_what_is_read_and_what_is_written(tmp_path):
    save_text_model(tmp_path / "model", "bart")
    _, _, signatures = described(tmp_path, prompt=40, sequence=20)
    assert signatures[ENCODER].shapes("max")["input_ids"] == (4, 40)
    shapes = signatures[STEP_DECODER].shapes("max")
    assert shapes["past_key_values.0.encoder.key"] == (4, 2, 40, 16)
    assert shapes["past_key_values.0.decoder.key"] == (4, 2, 19, 16)


@pytest.mark.parametrize(
    ("kind", "dims", "cause"),
    [
        ("bart", {"prompt": 65}, "lets prompt reach 65, but the model takes at most 64"),
        ("whisper", {"sequence": 33}, "lets sequence reach 33, but the model takes at most 32"),
        ("whisper", {"prompt": 8}, "reads no text"),
    ],
)
def test_sizes_that_the_model_cannot_take_are_refused(tmp_path, kind, dims, cause):
    model_and_inputs(kind, tmp_path / "model")
    with pytest.raises(ModelError, match=cause):
        described(tmp_path, **dims)


def test_a_part_or_given_inputs_keep_it_one_pass(tmp_path):
    save_text_model(tmp_path)
    inputs = Overrides(inputs={"input_ids": Input(dtype="int64", shape=("batch", 8))})
    assert task_of(Source(tmp_path, loading=Loading(submodule="encoder")), Overrides()) is None
    assert task_of(Source(tmp_path), inputs) is None
    with pytest.raises(ModelError, match="Remove `inputs`"):
        task_of(Source(tmp_path, loading=Loading(task="generate")), inputs)
