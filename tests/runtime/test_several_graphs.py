import numpy as np
import pytest

import pipeline
from pipeline.core.errors import ModelError
from pipeline.runtime.sealed import DamagedError
from tests.support.backend_graphs import normal
from tests.support.gpu import stand_in
from tests.support.releases import TOWERS, flip, towers
from tests.support.reports import command

TEXTS = {"words": normal(2, 32), "mask": np.ones((2, 32))}
IMAGES = {"pixels": normal(5, 32, seed=1)}


@pytest.fixture
def model(publish, out):
    with pipeline.load(out / publish(towers())) as loaded:
        yield loaded


def test_the_towers_answer_alone_or_together(model):
    both, texts, images = model(TEXTS | IMAGES), model(TEXTS), model(IMAGES | {"unused": 1})
    assert [spec.name for spec in model.inputs] == ["words", "mask", "pixels"]
    assert (list(texts), list(images)) == (["text_embeds"], ["image_embeds"])
    np.testing.assert_allclose(images["image_embeds"], IMAGES["pixels"] @ normal(32, 16, seed=100), atol=1e-4)
    scores = TOWERS.logit_scale * images["image_embeds"] @ texts["text_embeds"].T + TOWERS.logit_bias
    np.testing.assert_allclose(both["logits_per_image"], scores, rtol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        (
            {"pixel": 1},
            "No input of net/t/fp32 was given. It takes words, mask for its text graph; and pixels for",
        ),
        (IMAGES | {"words": TEXTS["words"]}, "No array was given for mask. Give all of words, mask"),
        (TEXTS | {"pixels": np.ones(32)}, r"pixels has shape \[32\]"),
        (TEXTS | {"pixels": np.ones((9, 32))}, "cannot take batch 9"),
        (TEXTS | {"mask": np.ones((1, 32))}, "batch is 2 in words and 1 in mask"),
    ],
)
def test_each_graph_checks_its_own_inputs(model, inputs, said):
    with pytest.raises(ModelError, match=said):
        model(inputs)


@pytest.mark.parametrize("graph", TOWERS.graphs)
def test_nothing_unchecked_is_loaded_with_any_graph(publish, out, graph):
    release = out / publish(towers())
    (release / graph / "plugins").mkdir()
    (release / graph / "plugins/new.so").touch()
    flip(release / graph / "model.onnx")
    with pytest.raises(DamagedError, match=rf"(?s){graph}/model.onnx does not match.*new.so is not in the"):
        pipeline.load(release)


def test_a_manifest_that_lacks_a_graph_of_its_task_is_not_loaded(publish, out):
    with pytest.raises(DamagedError, match="graphs that its task runs"):
        pipeline.load(out / publish({"text": towers()["text"]}))


def test_verify_replays_every_graph_and_names_the_one_that_is_wrong(publish, out):
    publish(towers())
    result = command("verify", out)
    assert result.exit_code == 0 and "Its 6 golden cases pass" in result.stdout
    publish(towers(image=1), truth=towers(), measured=towers())
    result = command("verify", out)
    assert result.exit_code == 1 and "image/golden/opt.json" in result.stdout and "text/" not in result.stdout


def test_each_graph_has_its_own_engine(publish, out, monkeypatch):
    release = out / publish(towers(), backend="tensorrt-rtx")
    stand_in(monkeypatch, "NVIDIA L4:89")
    assert pipeline.load(release, strict=True).runs_on.startswith("tensorrt-rtx")
    assert command("verify", out).exit_code == 0
    stand_in(monkeypatch, "NVIDIA A100:80")
    with pytest.warns(RuntimeWarning, match="runs on the CPU"):
        assert pipeline.load(release)(TEXTS | IMAGES)["logits_per_image"].shape == (5, 2)
