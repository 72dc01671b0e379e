"""Only some files of a folder are fetched, and they give the samples that the whole folder gives."""

import json

import numpy as np
import pytest
from PIL import Image

from pipeline.core.errors import ModelError
from tests.support.samples import Sampled, signature

FILES, TAKEN = 60, 8
NUMBERED = signature(("x", "float32", ("batch", 1)))
PICTURE = signature(("x", "uint8", ("batch", 3, 2, 2)))


def picture(file, number):
    Image.new("RGB", (2, 2), (number,) * 3).save(file)


ONE_SAMPLE = {
    ".png": picture,
    ".npy": lambda file, number: np.save(file, np.float32([number])),
    ".npz": lambda file, number: np.savez(file, x=np.float32([[number]])),
    ".json": lambda file, number: file.write_text(json.dumps({"x": [number]})),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


def fill(folder, suffix):
    """In subfolders that a bucket and a sorted list of paths put in different orders."""
    for number in range(FILES):
        parent = folder / ("a", "a-b", "a.c")[number % 3]
        parent.mkdir(parents=True, exist_ok=True)
        ONE_SAMPLE[suffix](parent / f"{number}{suffix}", number)


def sampled(folder, suffix=".npy", taken=TAKEN):
    takes = (PICTURE, {"kind": "image", "size": [2, 2]}) if suffix == ".png" else (NUMBERED, None)
    return Sampled(folder.parent, takes[0], folder, takes[1], validation={"samples": taken})


@pytest.mark.parametrize("suffix", ONE_SAMPLE)
def test_of_files_with_one_sample_each_only_those_drawn_are_fetched(folder, suffix):
    fill(folder, suffix)
    (folder / "archive.tar").write_bytes(b"a stray")
    (folder / "metadata.json").write_text("{}")
    samples = sampled(folder, suffix)
    assert TAKEN <= len(samples.fetched()) <= TAKEN + 2
    assert samples.info.warnings == ["The data has 2 files of another kind, which went unread."]
    samples.assert_as_from_the_whole(folder)


@pytest.mark.parametrize("suffix", [".png", ".npy"])
@pytest.mark.parametrize("taken", [1, 2, FILES - 1, FILES, FILES + 1])
def test_any_number_of_samples_is_the_same_as_from_the_whole(folder, suffix, taken):
    fill(folder, suffix)
    sampled(folder, suffix, taken).assert_as_from_the_whole(folder)


@pytest.mark.parametrize("rows", [0, 2, 1000])
def test_one_file_of_another_length_has_all_of_its_kind_read(folder, rows):
    fill(folder, ".npz")
    np.savez(folder / "other.npz", x=np.full((rows, 1), -1, np.float32))
    (folder / "archive.tar").write_bytes(b"a stray")
    samples = sampled(folder)
    assert len(samples.fetched()) == FILES + 1
    samples.assert_as_from_the_whole(folder)


def test_drawn_files_with_several_samples_have_all_read(folder):
    folder.mkdir()
    for number in range(FILES):
        (folder / f"{number}.jsonl").write_text(f"[{number}]\n[-1]\n")
    (folder / "smallest.jsonl").write_text("[1]")
    (folder / "largest.jsonl").write_text("[1.000000000000000]")
    sampled(folder).assert_as_from_the_whole(folder)


def test_a_file_named_after_the_input_is_found_among_many(folder):
    fill(folder, ".npy")
    np.save(folder / "x.npy", np.float32([[-1]]))
    assert np.ravel(sampled(folder).rows("x")).tolist() == [-1]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (b"version https://git-lfs", "is a Git LFS pointer")]
)
def test_a_broken_file_is_named_though_it_is_not_drawn(folder, content, cause):
    fill(folder, ".npy")
    (folder / "broken.npy").write_bytes(content)
    with pytest.raises(ModelError, match=f"{folder}/broken.npy: the file {cause}"):
        sampled(folder)


def test_a_folder_of_another_kind_is_refused_by_its_names(folder):
    fill(folder, ".png")
    with pytest.raises(ModelError, match=f"{folder} has nothing that this model can read: it holds .png"):
        sampled(folder)
