"""Recordings and images become what validation made of them."""

from contextlib import closing

import numpy as np
import psutil
import pytest
import soundfile
import transformers as tf
from PIL import Image

from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.runtime.generation.prompts import Reader
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.preprocessing import load_preprocessor
from pipeline.runtime.preprocess.settings import ProcessorSettings

pytestmark = pytest.mark.slow


def readers(processor, folder, name, *shape):
    processor.save_pretrained(folder)
    signature = Signature((TensorSpec(name, "float32", ("batch", *shape)),), ({"batch": DimRange(1, 1, 2)},))
    validation = load_preprocessor(ProcessorSettings("pil"), folder, Layout(signature))
    return closing(Reader(folder, signature)), validation


def assert_its_process_has_no_pytorch(reader):

    libraries = [each.path for each in psutil.Process(reader._processor._process.pid).memory_maps()]
    assert any("numpy" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_a_recording(tmp_path):
    ours, validation = readers(
        tf.WhisperFeatureExtractor(chunk_length=2), tmp_path, "input_features", 80, 200
    )
    wave = np.random.default_rng(0).uniform(-0.5, 0.5, (12_000, 2)).astype(np.float32)
    soundfile.write(file := tmp_path / "stereo.wav", wave, 8000, subtype="FLOAT")
    expected = validation.encode(file)["input_features"]
    with ours as reader:
        for prompt in (file, str(file), file.read_bytes(), wave.mean(axis=1)):
            made = reader.encoder_inputs(prompt, {"sample_rate": 8000})["input_features"]
            np.testing.assert_allclose(made, expected, atol=1e-3, strict=True)
        assert_its_process_has_no_pytorch(reader)
        for prompt, says in [
            (np.zeros(40_000), r"lasts 2\.5 seconds, and the release takes at most 2\."),
            (np.zeros(100, np.int16), "1-D array of floats"),
            ("Say hello", "there is no file Say hello"),
            (b"RIFF", "cut off, corrupt"),
        ]:
            with pytest.raises(ModelError, match=says):
                reader.encoder_inputs(prompt, {})
        process = reader._processor._process
    assert process.returncode is not None


def test_an_image(tmp_path):
    processor = tf.ViTImageProcessor(size={"height": 24, "width": 32})
    ours, validation = readers(processor, tmp_path, "pixel_values", 3, 24, 32)
    pixels = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / "noise.png")
    expected = validation.encode(file)["pixel_values"]
    with ours as reader:
        for prompt in (file, pixels, Image.open(file)):
            np.testing.assert_array_equal(
                reader.encoder_inputs(prompt, {})["pixel_values"], expected, strict=True
            )
        assert_its_process_has_no_pytorch(reader)
        with pytest.raises(ModelError, match="Give them as uint8"):
            reader.encoder_inputs(pixels / 255, {})
