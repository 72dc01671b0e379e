"""`predict` gives what PyTorch gives for the same raw input, from releases that a run made."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from numpy.testing import assert_allclose
from PIL import ExifTags, Image

import pipeline
from pipeline.core.errors import FleetError, ModelError
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.preprocessing import load_preprocessor
from pipeline.runtime.preprocess.settings import load_settings
from tests.support.clip import add_clip, captions, pictures, processed, save_siglip
from tests.support.fleet import Fleet, InProcess, weights
from tests.support.releases import linear
from tests.support.serving import TEXTS, add_tagger

pytestmark = pytest.mark.slow
assert_close = partial(assert_allclose, atol=1e-4)
BATCH = {"batch": {"min": 2, "opt": 2, "max": 3}}


def add_listener(fleet):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": [8], "conv_kernel": [40], "conv_stride": [20], "num_conv_pos_embeddings": 4}
    model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embedding_groups=2))
    for part in (model, tf.Wav2Vec2FeatureExtractor(sampling_rate=8000)):
        part.save_pretrained(fleet.folder / "listener")
    dims = BATCH | {"samples": {"min": 400, "opt": 800, "max": 1600}}
    fleet.models["listener"] = {"name": "listener", "source": "listener", "dims": dims}
    return model.eval()


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("fleet"))
    fleet.zoo["defaults"] = {"precisions": ["fp32"]}
    fleet.originals = {
        "tagger": add_tagger(fleet),
        "listener": add_listener(fleet),
        "siglip": add_clip(fleet, "siglip", save_siglip),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.fleet.run.RayExecutor", InProcess(fleet.folder / "node"))
        report = fleet.run()
    assert report.ok, [row.error for row in report.variants]
    return fleet


def loaded(zoo, name):
    return pipeline.load(zoo.out / "models" / name / "cpu/fp32")


@torch.no_grad()
def tags(zoo, *texts, longest=None):
    tokenizer = tf.AutoTokenizer.from_pretrained(zoo.folder / "tagger")
    tokens = tokenizer(*texts, truncation=True, max_length=longest, return_tensors="pt")
    return zoo.originals["tagger"](**tokens).logits[0].numpy()


def test_texts_and_pairs_of_any_number_and_length(zoo):
    samples = [*TEXTS * 4, ("a cat", "the dog"), ["a", "dog"]]
    with loaded(zoo, "tagger") as model:
        assert model.labels == ["other", "animal"]
        for given in (samples, tuple(samples), iter(samples)):
            for sample, answer in zip(samples, model.predict(given)["logits"], strict=True):
                assert_close(answer, tags(zoo, *[sample] if isinstance(sample, str) else sample), strict=True)
        with ThreadPoolExecutor(4) as pool:
            for text, answer in zip(TEXTS, pool.map(model.predict, TEXTS), strict=True):
                assert_close(answer["logits"], tags(zoo, text), strict=True)
        assert_close(model.predict(np.array(TEXTS))["logits"][1], tags(zoo, TEXTS[1]))
        assert_close(model.predict(io.StringIO("a cat\na dog"))["logits"][1], tags(zoo, "a dog"))
        assert_close(model.predict("sat", prompt_name="pet")["logits"], tags(zoo, "the dog sat"))
        assert model.predict([]) == {"logits": []}


def test_a_text_that_the_model_would_read_whole_is_cut_only_when_asked(zoo):
    with loaded(zoo, "tagger") as model:
        with pytest.raises(ModelError, match=r"samples\[1\]: it is longer than the 8 tokens.*truncate=True"):
            model.predict(["a", "the cat " * 4])
        cut = model.predict("the cat " * 4, truncate=True)["logits"]
        assert_close(cut, tags(zoo, "the cat " * 4, longest=8))


@pytest.mark.parametrize(
    ("name", "given", "options", "says"),
    [
        ("tagger", ["a", None], {}, r"samples\[1\]: it is of type NoneType"),
        ("tagger", [("a", "b", "c")], {}, "or two of them as a pair"),
        ("tagger", ("a", "cat"), {}, "one pair or two samples"),
        ("tagger", np.ones((2, 4), int), {}, "already go in a dict"),
        ("tagger", "\ud83d", {}, "half of a character"),
        ("tagger", "a", {"prompt_name": "query"}, "no prompt called query"),
        ("tagger", None, {"images": ["a.png"]}, "takes text"),
        ("tagger", None, {}, "as one argument"),
        ("listener", "gone.wav", {}, "there is no file gone.wav"),
        ("listener", b"", {}, "the file is empty"),
        ("listener", np.zeros(800, np.int16), {}, "floats from -1 to 1"),
        ("listener", np.zeros((800, 2)), {}, "1-D array"),
        ("listener", np.full(800, np.nan), {}, "floats from -1 to 1"),
        ("listener", np.zeros(2400), {}, r"lasts 0\.3 seconds, and the release takes at most 0\.2\."),
        ("listener", np.zeros(80), {}, r"lasts 0\.01 seconds, and the release takes at least"),
        ("siglip", ["cat.PNG"], {}, "may be a text or an image"),
        ("siglip", None, {"images": np.zeros((1, 3, 16, 16), np.float32)}, "uint8 pixels"),
    ],
)
def test_what_cannot_be_read_is_named(zoo, name, given, options, says):
    with loaded(zoo, name) as model, pytest.raises(ModelError, match=says):
        model.predict(given, **options)


@torch.no_grad()
def test_recordings(zoo, tmp_path):
    extractor = tf.AutoFeatureExtractor.from_pretrained(zoo.folder / "listener")
    waves = [0.1 + 0.2 * np.sin(np.arange(n, dtype=np.float32) / (3 + n / 400)) for n in (500, 1600, 500)]
    expected = [
        zoo.originals["listener"](**extractor(wave, sampling_rate=8000, return_tensors="pt")).logits[0]
        for wave in waves
    ]
    soundfile.write(file := tmp_path / "first.wav", waves[0], 8000, subtype="FLOAT")
    soundfile.write(finer := tmp_path / "finer.wav", waves[1], 16000, subtype="FLOAT")
    with loaded(zoo, "listener") as model:
        for first in (waves[0], file, str(file), file.read_bytes(), io.BytesIO(file.read_bytes())):
            for answer, truth in zip(model.predict([first, *waves[1:]])["logits"], expected, strict=True):
                assert_close(answer, truth)
        assert_close(model.predict(np.r_[waves[1], waves[0]], truncate=True)["logits"], expected[1])
        assert_close(model.predict(waves[1], sample_rate=16000)["logits"], model.predict(finer)["logits"])


@torch.no_grad()
def test_texts_with_images(zoo, tmp_path):
    texts, images = [*captions(10), "b" * 30], pictures(9)
    tokenizer = tf.AutoTokenizer.from_pretrained(zoo.folder / "siglip")
    ids = tokenizer(
        texts, padding="max_length", truncation=True, max_length=12, return_tensors="pt"
    ).input_ids
    truth = zoo.originals["siglip"](ids, processed(zoo.folder / "siglip", ["a"], images)["pixel_values"])
    images[0].save(file := tmp_path / "first.png")
    with loaded(zoo, "siglip") as model:
        answers = model.predict(texts=texts, images=[str(file), *images[1:]])
        for name in ("text_embeds", "image_embeds", "logits_per_image"):
            assert_close(answers[name], truth[name].numpy(), strict=True)
        one = model.predict(texts=texts, images=io.BytesIO(file.read_bytes()))
        assert_close(one["logits_per_image"], truth.logits_per_image[0].numpy(), strict=True)
        assert_close(model.predict(texts[0])["text_embeds"], truth.text_embeds[0].numpy(), strict=True)
        assert_close(model.predict(np.stack(images))["image_embeds"], truth.image_embeds)
        assert_close(model.predict({"input_ids": ids})["text_embeds"], truth.text_embeds)


def test_a_photo_is_turned_upright_whether_or_not_the_caller_opened_it(zoo, tmp_path):
    (upright,), exif = pictures(1), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file := tmp_path / "turned.png", exif=exif)
    with loaded(zoo, "siglip") as model, Image.open(file) as opened:
        expected, *others = model.predict([upright, file, opened, opened.convert("RGBA")])["image_embeds"]
    assert_close(others, [expected] * 3)


def test_a_file_that_was_put_beside_the_tokenizer_is_not_read(zoo, tmp_path):
    copy = shutil.copytree(zoo.out / "models/tagger/cpu/fp32", tmp_path / "copy")
    (folder,) = copy.glob("*/assets/preprocess")
    (folder / ".DS_Store").touch()
    assert pipeline.load(copy).predict("a")
    (folder / "added_tokens.json").write_text("{}")
    with pytest.raises(FleetError, match=r"added_tokens\.json is not in the manifest"):
        pipeline.load(copy).predict("a")


def test_rows_of_numbers(publish, out):
    x = weights(0, 100, 32)
    with pipeline.load(out / publish(linear())) as model:
        expected = np.concatenate([model({"x": row[None]})["y"] for row in x])
        for given in (x, {"x": x}, x.tolist(), list(x), iter(x), torch.tensor(x, requires_grad=True)):
            assert_close(model.predict(given)["y"], expected, strict=True)
        assert_close(model.predict(x[0])["y"], expected[0], strict=True)
        assert not any(len(y) for none in ([], x[:0], {"x": x[:0]}) for y in model.predict(none).values())
        with pytest.raises(ModelError, match=r"has no preprocessing, and takes x \(float32 \[batch, 32\]\)"):
            model.predict(["a text"])


def test_an_earlier_release_of_a_timm_model_without_crop_pct_is_still_cropped(tmp_path):
    from timm.data import create_transform

    stored = {"kind": "image", "size": [14, 14], "resize": 16, "crop_mode": "center", "crop_pct": None}
    stored |= {"interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.2] * 3}
    (tmp_path / "preprocess.json").write_text(json.dumps(stored))
    inputs = (TensorSpec("x", "float32", ("batch", 3, 14, 14)),)
    layout = Layout(Signature(inputs, ({"batch": DimRange(1, 1, 2)},)))
    (image,) = pictures(1)
    made = load_preprocessor(load_settings(tmp_path), tmp_path, layout).encode(image)["x"][0]
    assert_close(made, create_transform(14, interpolation="bicubic", mean=[0.5] * 3, std=[0.2] * 3)(image))
