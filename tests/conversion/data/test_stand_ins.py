"""What is made up for a model that comes with no data."""

import numpy as np
import pytest
import transformers as tf

from tests.support.samples import FEATURES, Sampled, features, signature

IMAGE = ("x", "float32", ("batch", 3, 16, 16))


def test_inputs_whose_values_are_unknown_are_listed(tmp_path):
    inputs = signature(
        ("x", "float32", ("batch", 3)),
        ("ranged", "float32", ("batch", 3), (0, 9)),
        ("counts", "int64", ("batch", 3)),
        ("attention_mask", "int64", ("batch", 3)),
        ("flag", "bool", ("batch",)),
        ("pixels", "uint8", ("batch", 8, 8, 3)),
    )
    sampled = Sampled(tmp_path, inputs, {})
    assert sampled.info.undescribed_inputs == ["x", "counts"]
    assert np.ptp(sampled.rows("pixels")) == 255
    np.save(tmp_path / "d.npy", features(4))
    assert Sampled(tmp_path, FEATURES, {"calibration": tmp_path / "d.npy"}).info.undescribed_inputs == []


@pytest.mark.parametrize("by_processor", [False, True])
def test_pictures_go_through_the_normalization(tmp_path, by_processor):
    processor = tf.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=0.25, image_std=0.001)
    own = {"kind": "image", "mean": [0.25], "std": [0.001]}
    described = ({"kind": "processor"}, processor) if by_processor else (own,)
    sampled = Sampled(tmp_path, signature(IMAGE, ("age", "float32", ("batch", 1))), {}, *described)
    assert sampled.info.undescribed_inputs == ["age"]
    for folder in ("validation", "shapes"):
        rows = np.array(sampled.rows("x", folder))
        assert (rows.min(), rows.max()) == pytest.approx((-250, 750))
        assert rows.mean(axis=(1, 2, 3)).std() > 100


def test_a_stated_range_wins_and_preprocessing_that_does_not_fit_describes_nothing(tmp_path):
    ranged = Sampled(tmp_path, signature((*IMAGE, (5, 6))), {}, {"kind": "image"})
    assert np.min(ranged.rows("x")) >= 5
    assert Sampled(tmp_path, FEATURES, {}, {"kind": "image"}).info.undescribed_inputs == ["x"]


def test_token_ids_span_the_vocabulary(tmp_path):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    tokenizer = tf.BertTokenizer({word: index for index, word in enumerate(words)})
    names = ("src", "src_key_padding_mask", "positions")
    inputs = signature(*((name, "int64", ("batch", "n")) for name in names), n=(1, 8, 16))
    sampled = Sampled(tmp_path, inputs, {}, {"kind": "text"}, tokenizer)
    assert sampled.info.undescribed_inputs == []
    assert set(np.ravel(sampled.rows("src"))) == set(range(12))
    optimum = sampled.batches("shapes")[0].arrays
    assert optimum["src_key_padding_mask"].sum(axis=1).tolist() == [0, 0, 0, 2]
    assert optimum["positions"][0].tolist() == list(range(8))


def test_sound_is_a_wave_of_any_loudness_or_its_extractors_features(tmp_path):
    waves = signature(("x", "float32", ("batch", "n")), n=(400, 800, 1600))
    peaks = np.abs(Sampled(tmp_path, waves, {}, {"kind": "audio", "sample_rate": 16000}).rows("x")).max(
        axis=1
    )
    assert peaks.max() == 1
    assert peaks.min() < 0.05
    extractor = tf.WhisperFeatureExtractor(chunk_length=1)
    spectra = signature(("input_features", "float32", (1, 80, 100)))
    sampled = Sampled(tmp_path, spectra, {}, {"kind": "processor"}, extractor)
    assert sampled.info.undescribed_inputs == []
    assert all(np.ptp(row) <= 2.001 for row in sampled.rows("input_features"))  # Whisper keeps 80 dB.
