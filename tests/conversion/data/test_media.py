import io
import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from pipeline.core.errors import ModelError
from tests.support.samples import Sampled, factory, signature
from tests.support.usercode import imported

IMAGES = signature(("x", "float32", ("batch", 3, 8, 8)))
CROP = {
    "kind": "image",
    "size": [8, 8],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2] * 3,
}
GREY = np.random.default_rng(0).integers(0, 256, (21, 34), np.uint8)
PICTURE = Image.fromarray(GREY).convert("RGB")


@pytest.mark.parametrize("squash", [False, True])
def test_images_are_preprocessed_as_torchvision_does_it(tmp_path, squash):
    from torchvision import transforms as t

    colour = Image.fromarray(np.random.default_rng(0).integers(0, 256, (21, 34, 3), np.uint8))
    colour.save(tmp_path / "a.png")
    steps = [
        t.Resize((10, 10) if squash else 10, t.InterpolationMode.BICUBIC),
        t.CenterCrop(8),
        t.ToTensor(),
        t.Normalize(CROP["mean"], CROP["std"]),
    ]
    (row,) = Sampled(
        tmp_path, IMAGES, tmp_path / "a.png", CROP | ({"crop_mode": "squash"} if squash else {})
    ).rows("x")
    np.testing.assert_allclose(row, t.Compose(steps)(colour), atol=1e-6)


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path):
    folder = tmp_path / "photos"
    (folder / "class b").mkdir(parents=True)
    PICTURE.save(folder / "license.png")
    PICTURE.save(folder / "class b" / "ÉTÉ.BMP")
    PICTURE.convert("RGBA").save(folder / "rgba.png")
    PICTURE.convert("CMYK").save(folder / "cmyk.tif")
    Image.fromarray(GREY).save(folder / "grey.png")
    Image.fromarray(GREY).convert("P").save(folder / "palette.gif")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / "16-bit.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    for stray in ("Thumbs.db", "labels.json", "._clean.png", ".DS_Store"):
        (folder / stray).write_text("stray")
    sampled = Sampled(tmp_path, IMAGES, folder, CROP)
    assert len(sampled.rows("x")) == 8
    assert len({row.tobytes() for row in sampled.rows("x")}) == 1
    assert sampled.info.warnings == ["The data has 2 files of another kind, which went unread."]


def test_pixels_in_arrays_and_tables_are_preprocessed_too(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    np.save(tmp_path / "last.npy", np.asarray(PICTURE)[None])
    np.save(tmp_path / "first.npy", np.asarray(PICTURE).transpose(2, 0, 1)[None])
    image = {"bytes": (tmp_path / "a.png").read_bytes(), "path": "a.png"}
    pq.write_table(pa.table({"image": [image], "label": [1]}), tmp_path / "t.parquet")
    names = ("a.png", "last.npy", "first.npy", "t.parquet")
    assert (
        len({Sampled(tmp_path, IMAGES, tmp_path / name, CROP).result.artifact.digest for name in names}) == 1
    )


@pytest.mark.parametrize("samples", ["[(x,) for x in pixels]", "[[pixels]]", "[pixels]"])
def test_pixels_from_a_dataset_or_a_loader_are_preprocessed_too(tmp_path, samples):
    entry = factory(tmp_path, f"pixels = np.full((2, 3, 8, 8), 255, 'uint8')\nreturn {samples}")
    rows = Sampled(tmp_path, IMAGES, {"validation": entry}, CROP).rows("x")
    np.testing.assert_allclose(np.mean(rows, axis=(2, 3)), [[3, 2.5, 2]] * 2, rtol=1e-6)


def test_an_image_with_its_label_is_told_to_drop_the_label(tmp_path):
    entry = factory(tmp_path, "from PIL import Image\nyield Image.new('L', (9, 9)), 1")
    with pytest.raises(ModelError, match="no labels"):
        Sampled(tmp_path, IMAGES, {"validation": entry}, CROP)


def test_a_model_may_take_bytes_with_the_channels_last(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    last = signature(("x", "uint8", ("batch", 21, 34, 1)))
    (row,) = Sampled(tmp_path, last, tmp_path / "a.png", {"kind": "image", "size": [21, 34]}).rows("x")
    np.testing.assert_array_equal(row[..., 0], GREY, strict=True)


def test_a_large_folder_is_sampled_across_its_classes(tmp_path):
    (tmp_path / "d").mkdir()
    for shade in range(10):
        Image.new("L", (1, 1), shade).save(tmp_path / f"d/{shade}.png")
    one_pixel = signature(("x", "uint8", ("batch", 1, 1, 1)))
    sampled = Sampled(tmp_path, one_pixel, tmp_path / "d", {"kind": "image"}, validation={"samples": 5})
    assert [row.item() // 2 for row in sampled.rows("x")] == [0, 1, 2, 3, 4]


def test_a_transformers_model_uses_its_own_image_processor(tmp_path):
    from transformers import ViTImageProcessor

    PICTURE.save(tmp_path / "a.png")
    processor = ViTImageProcessor(size={"height": 8, "width": 8})
    rows = Sampled(tmp_path, IMAGES, tmp_path / "a.png", {"kind": "processor"}, processor).rows("x")
    np.testing.assert_array_equal(rows, processor(PICTURE, return_tensors="np")["pixel_values"])


@pytest.mark.parametrize("kind", ["image", "processor"])
def test_images_keep_their_size_within_a_range_and_their_proportions_beyond_it(tmp_path, kind):
    from transformers import ViTImageProcessor

    (tmp_path / "d").mkdir()
    for name, size in enumerate([(21, 34), (400, 100), (2, 2), (10, 1000)]):
        PICTURE.resize(size[::-1]).save(tmp_path / f"d/{name}.png")
    ranged = signature(("x", "float32", ("batch", 3, "h", "w")), h=(8, 16, 40), w=(8, 16, 40))
    processor = ViTImageProcessor(size={"height": 16, "width": 16}, do_normalize=False)
    settings = {"kind": kind, **({"any_size": True} if kind == "image" else {})}
    rows = Sampled(tmp_path, ranged, tmp_path / "d", settings, processor).rows("x")
    assert [row.shape[1:] for row in rows] == [(21, 34), (32, 8), (16, 16), (8, 40)]
    np.testing.assert_allclose(rows[0][0], GREY / 255, atol=1e-6)


def test_a_processor_that_keeps_proportions_decides_the_size_and_padding_is_masked(tmp_path):
    from transformers import DetrImageProcessor

    (tmp_path / "d").mkdir()
    PICTURE.save(tmp_path / "d/a.png")
    PICTURE.resize((20, 100)).save(tmp_path / "d/b.png")
    inputs = ("pixel_values", "float32", ("batch", 3, "h", "w")), ("pixel_mask", "int64", ("batch", "h", "w"))
    ranged = signature(*inputs, h=(8, 16, 40), w=(8, 16, 40))
    processor = DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 100})
    sampled = Sampled(tmp_path, ranged, tmp_path / "d", {"kind": "processor"}, processor)
    own, scaled = sampled.rows("pixel_values")
    np.testing.assert_array_equal(own, processor(PICTURE, return_tensors="np")["pixel_values"][0])
    assert scaled.shape == (3, 40, 8)
    largest = sampled.batches("shapes")[-1].arrays
    assert largest["pixel_mask"][0].all() and not largest["pixel_mask"].all()
    np.testing.assert_array_equal(largest["pixel_values"].any(1), largest["pixel_mask"])


def test_a_broken_image_is_named(tmp_path):
    (tmp_path / "d").mkdir()
    PICTURE.save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "d/cut.jpg").write_bytes(whole.getvalue()[:-200])
    with pytest.raises(ModelError, match=f"^{tmp_path}/d/cut.jpg: the file is cut off"):
        Sampled(tmp_path, IMAGES, tmp_path / "d", CROP)


WAVES = signature(("x", "float32", ("batch", "samples")), samples=(400, 800, 1600))
AUDIO = {"kind": "audio", "sample_rate": 16000}


def tone(rate, seconds=0.05):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"),
    [
        (16000, 1, "PCM_16"),
        (16000, 1, "PCM_U8"),
        (16000, 2, "PCM_24"),
        (44100, 2, "FLOAT"),
        (8000, 1, "PCM_16"),
    ],
)
def test_every_form_of_a_recording_gives_the_same_wave(tmp_path, rate, channels, subtype):
    soundfile.write(tmp_path / "a.WAV", np.stack([tone(rate)] * channels, axis=1), rate, subtype)
    (row,) = Sampled(tmp_path, WAVES, tmp_path / "a.WAV", AUDIO).rows("x")
    np.testing.assert_allclose(row[50:-50], tone(16000)[50:-50], atol=0.01)


def test_recordings_are_brought_within_the_dims_and_normalized_by_their_extractor(tmp_path):
    from transformers import Wav2Vec2FeatureExtractor

    (tmp_path / "d").mkdir()
    soundfile.write(tmp_path / "d/long.wav", tone(16000, 1), 16000)
    soundfile.write(tmp_path / "d/short.wav", tone(16000, 0.01), 16000)
    long, short = Sampled(
        tmp_path, WAVES, tmp_path / "d", {"kind": "processor"}, Wav2Vec2FeatureExtractor()
    ).rows("x")
    assert (len(long), len(short)) == (1600, 400)
    assert long.std() == pytest.approx(1, abs=1e-3)


def test_a_recording_written_to_a_pipe_needs_no_length(tmp_path):
    soundfile.write(file := tmp_path / "a.wav", tone(16000), 16000)
    file.write_bytes(file.read_bytes()[:40] + b"\xff" * 4 + file.read_bytes()[44:])
    assert len(Sampled(tmp_path, WAVES, file, AUDIO).rows("x")[0]) == 800


@pytest.mark.parametrize("kept", [4, 1200])
def test_a_broken_recording_is_named(tmp_path, kept):
    soundfile.write(file := tmp_path / "a.wav", tone(16000), 16000)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"^{tmp_path}/a.wav: the file is cut off"):
        Sampled(tmp_path, WAVES, tmp_path / "a.wav", AUDIO)


@pytest.mark.parametrize(("name", "identity"), [("photos", lambda x: hash(x.tobytes())), ("sentences", str)])
def test_the_demo_data_has_distinct_samples_in_each_split(name, identity):
    with imported(Path(__file__).parents[3] / "configs", f"demo_data:{name}") as source:
        samples = [itertools.islice(source(split), 900) for split in ("calibration", "validation")]
        assert len({identity(sample) for sample in itertools.chain(*samples)}) == 1800
