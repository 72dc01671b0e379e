import json
import random
import re

import numpy as np
import pytest
import soundfile
from PIL import Image

from pipeline.core.errors import ModelError
from tests.support.labels import LabelledSet
from tests.support.samples import factory, signature


def read(folder, labels, size=(8, 8), settings=None, data="d", **keys):
    takes = signature(("x", "float32", ("batch", 3, *size)))
    preprocess = {"kind": "image", "size": size} | (settings or {})
    data = folder / data if isinstance(data, str) else data
    return LabelledSet(folder, data, labels, signature=takes, **{"preprocess": preprocess} | keys)


def save(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file)


def photos(folder, *names):
    """Each has its position as its shade."""
    for shade, name in enumerate(names):
        save(folder / "d" / name, np.full((8, 8), shade))


def by_shade(found):
    return {round(row.max() * 255): label for row, label in found.pairs()}


@pytest.mark.parametrize("labels", ["label", "folders"])
def test_class_folders_are_sorted_unless_the_model_names_them(tmp_path, labels):
    photos(tmp_path, "val/dog/images/1.png", "val/cat/images/1.png", "val/dog/images/2.png")
    assert by_shade(read(tmp_path, labels)) == {0: 1, 1: 0, 2: 1}
    assert by_shade(read(tmp_path, labels, own=["owl", "Dog", "cat"])) == {0: 1, 1: 2, 2: 1}


def test_a_class_of_which_nothing_is_drawn_keeps_its_place(tmp_path):
    photos(tmp_path, "ant/0.png", *(f"bee/{n}.png" for n in range(60)))
    found = read(tmp_path, "folders", quality={"samples": 3}, validation={"samples": 3})
    assert (list(by_shade(found).values()), found.info.available) == ([1, 1, 1], 61)
    assert max(len(stage.files) for stage in found.stages.ran if stage.name == "fetch") == 3


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        (["1/a.png", "2/a.png"], "label", "whether the folders 1, 2 are names or positions"),
        ([f"{n}/a.png" for n in range(11)], "label", "whether the folders 0, 1, 10, 2"),
        (["train/cat/a.png", "test/dog/a.png"], "label", "which folders of"),
        (["cat/a.png", "b.png"], "label", "b.png is in no folder that names its class"),
        (["cat/a.png", "dog/a.png"], "breed", "has no table with a column 'breed'"),
    ],
)
def test_folders_that_are_not_clearly_classes(tmp_path, names, labels, message):
    photos(tmp_path, *names)
    with pytest.raises(ModelError, match=re.escape(message)):
        read(tmp_path, labels)


TABLES = {
    "metadata.csv": "file_name,label\nsub/b.png,0\na.png,1\nother.png,0\n",
    "metadata.jsonl": '{"file_name": "a.png", "label": 1}\n{"file_name": "sub\\\\b.png", "label": 0}',
    "ids.csv": "id;breed\nb;cat\na;dog\nc;\n",
    "bare.csv": "d/a.png,dog\nd/sub/b.png,cat\n",
    "val.txt": "a.png 1\nb.png\t0\n",
    "map.json": '{"a.png": 1, "b.png": 0}',
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_names_each_file(tmp_path, name):
    photos(tmp_path, "a.png", "sub/b.png", "c.png")
    (tmp_path / "d" / name).write_text(TABLES[name])
    found = read(tmp_path, "label" if "metadata" in name else tmp_path / "d" / name)
    assert (by_shade(found), found.info.available) == ({0: 1, 1: 0}, 3)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a.png 1\n", "whether the label of a is that of"),
        ("x/a.png 1\nx/a.png 0\n", "has several labels for"),
        ("1\n0\n", "does not say which file each label belongs to"),
        ("b.png 1\n", "has a label for none of its samples"),
    ],
)
def test_a_table_that_does_not_name_each_file_once(tmp_path, table, message):
    photos(tmp_path, "x/a.png", "y/a.png")
    (tmp_path / "y.txt").write_text(table)
    with pytest.raises(ModelError, match=message):
        read(tmp_path, tmp_path / "y.txt")


def test_a_dataset_of_images(tmp_path):
    body = "from PIL import Image\nreturn [(Image.new('L', (9, 9), n), n % 2) for n in range(3)]"
    assert by_shade(read(tmp_path, "label", data=factory(tmp_path, body))) == {0: 0, 1: 1, 2: 0}


def test_a_transcript_beside_each_recording(tmp_path):
    (tmp_path / "d").mkdir()
    for length, text in {100: "ten of clubs", 200: "go forward"}.items():
        soundfile.write(tmp_path / f"d/{length}.wav", np.full(length, 0.5), 8000)
        (tmp_path / f"d/{length}.txt").write_text(f"{text}\n")
    takes, settings = (
        signature(("x", "float32", ("batch", "n")), n=(1, 9, 999)),
        {"kind": "audio", "sample_rate": 8000},
    )
    found = LabelledSet(tmp_path, tmp_path / "d", tmp_path / "d", "wer", takes, preprocess=settings)
    assert {len(row): label for row, label in found.pairs()} == {100: "ten of clubs", 200: "go forward"}


@pytest.mark.parametrize("seed", range(10))
def test_masks_and_boxes_move_with_their_image(tmp_path, seed):
    """A white rectangle is still under its labels after any resizing, cropping and padding."""
    draw = random.Random(seed)
    height, width = draw.randint(40, 700), draw.randint(40, 700)
    x1, y1, x2, y2 = width * 4 // 10, height * 3 // 10, width * 13 // 20, height * 6 // 10
    mask = np.zeros((height, width))
    mask[y1:y2, x1:x2] = 1
    save(tmp_path / "d/images/a.png", mask * 255)
    save(tmp_path / "d/masks/a.png", mask * (255 if seed % 2 else 1))
    coco = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "annotations": [{"image_id": 7, "category_id": 5, "bbox": [x1, y1, x2 - x1, y2 - y1]}],
        "categories": [{"id": 5, "name": "door"}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    settings = [{}, {"crop_pct": 0.8}, {"crop_pct": 1, "crop_mode": "border"}][seed % 3]
    [(pixels, moved)] = read(tmp_path, "masks", (64, 96), settings, metric="mean_iou").pairs()
    assert (moved[pixels[0] > 0.9] == 1).all() and (moved[pixels[0] < 0.1] != 1).all()
    assert (moved == -100).any() == (seed % 3 == 2)
    keys = {"metric": "map", "own": ["wall", "door"], "data": "d/images"}
    [(_, boxes)] = read(tmp_path, tmp_path / "coco.json", (64, 96), settings, **keys).pairs()
    rows, columns = np.nonzero(moved == 1)
    assert boxes.tolist() == [
        pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1, 1], abs=0.51)
    ]


def test_a_processors_own_crop_and_its_unscored_class(tmp_path):
    from transformers import ConvNextImageProcessor

    mask = np.repeat(np.arange(40)[None] // 10, 20, axis=0)
    save(tmp_path / "d/a.png", mask * 50)
    save(tmp_path / "masks/a.png", mask)
    processor = ConvNextImageProcessor(size={"shortest_edge": 10}, crop_pct=0.5)
    processor.do_reduce_labels = True
    keys = {"metric": "mean_iou", "preprocess": {"kind": "processor"}, "assets": processor}
    [(_, moved)] = read(tmp_path, tmp_path / "masks", (10, 10), **keys).pairs()
    assert moved.tolist() == [[0] * 5 + [1] * 5] * 10


@pytest.mark.parametrize(
    ("label", "metric", "message"),
    [
        ("np.zeros((8, 16), int)", "mean_iou", "its image is 8 by 8, and its mask 8 by 16"),
        ("Image.new('RGB', (8, 8), 'red')", "mean_iou", "is no mask of classes"),
        ("{'bbox': [[5, 5, 7, 7]], 'category': [0]}", "map", "do not fit an image 8 wide"),
        ("{'boxes': [[0.1, 0.1, 0.5, 0.5]], 'labels': [0]}", "map", "do not fit an image 8 wide"),
        ("{'boxes': [[5, 5, 2, 2]], 'labels': [0]}", "map", "ends before it starts"),
        ("{'boxes': [[1, 1, 2, 2]]}", "map", "is not boxes with a class each"),
    ],
)
def test_regions_that_do_not_fit_their_image(tmp_path, label, metric, message):
    data = factory(tmp_path, f"from PIL import Image\nreturn [(Image.new('L', (8, 8)), {label})]")
    with pytest.raises(ModelError, match=f"sample 0: .*{message}"):
        read(tmp_path, "label", data=data, metric=metric)
