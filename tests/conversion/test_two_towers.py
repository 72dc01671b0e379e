"""CLIP and its kin, from a folder to one release of two graphs."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as tf

import pipeline
from pipeline.conversion.checkpoint.describing import describe, graphs_of
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.source import Loading, Source
from pipeline.conversion.recipe import prepare
from pipeline.core.batches import read_batches
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, OutputSpec
from pipeline.zoo.schema import Dim, Input, Preprocess
from tests.support.clip import (
    DIMS,
    TOKENS,
    add_clip,
    captions,
    pictures,
    processed,
    save_clip,
    save_pairs,
    save_siglip,
    save_trained_clip,
)
from tests.support.fleet import CPU, Fleet, ran, rtx, statuses
from tests.support.models import zoo_model


def assert_answers_as(model, release, inputs, atol):
    with torch.no_grad():
        expected = model(**inputs)
    with pipeline.load(release) as loaded:
        actual = loaded(inputs)
    for name in ("text_embeds", "image_embeds"):
        np.testing.assert_allclose(actual[name], expected[name], atol=atol)
    np.testing.assert_allclose(actual["logits_per_image"], expected.logits_per_image, atol=15 * atol)


@pytest.mark.slow
def test_clip_in_every_precision_and_on_tensorrt(tmp_path, in_process):
    fleet = Fleet(tmp_path / "fleet", cpu=CPU, gpu=rtx("sm89"))
    model = add_clip(fleet, save=save_trained_clip, precisions=["fp32", "fp16", "int8"])
    report = fleet.run()
    assert statuses(report) == {
        f"clip/{target}/{precision}": status
        for target, status in (("cpu", "validated"), ("gpu", "built"))
        for precision in ("fp32", "fp16", "int8")
    }, [row.error for row in report.variants]
    warnings = [text for row in report.variants for text in row.warnings]
    assert not [text for text in warnings if "neither clearly faster" not in text]  # which rests on a timing
    assert all((row.speedup is None) == (row.target == "gpu") for row in report.variants)
    inputs = processed(fleet.folder / "clip", captions(5, seed=9), pictures(3, seed=9))
    for precision, atol in (("fp32", 1e-5), ("fp16", 5e-3), ("int8", 0.1)):
        assert_answers_as(model, fleet.out / "models/clip/cpu" / precision, inputs, atol)

    with pytest.warns(RuntimeWarning), pipeline.load(fleet.out / "models/clip/gpu/int8") as release:
        manifest = release.manifest
    assert {
        "text/model.plan",
        "image/model.plan",
        "text/assets/preprocess/tokenizer.json",
    } <= manifest.files.keys()
    assert manifest.graphs["image"].signature.outputs == (
        OutputSpec("image_embeds", "float32", ("batch", 32)),
    )
    assert manifest.task.logit_scale == pytest.approx(model.logit_scale.exp().item())
    assert 0 < manifest.task_metrics.outputs["logits_per_image"].signal_error < 0.4

    assert not ran(fleet.run())


@pytest.mark.slow
def test_siglip_keeps_its_padding_and_its_bias(fleet, in_process):
    model = add_clip(fleet, save=save_siglip)
    assert statuses(fleet.run()) == {"clip/cpu/fp32": "validated"}
    release = fleet.out / "models/clip/cpu/fp32"
    assets = release / fleet.current("clip/cpu/fp32")["release"] / "text/assets/preprocess"
    padding = json.loads((assets / "preprocess.json").read_text())["padding"]
    inputs = processed(fleet.folder / "clip", captions(3), pictures(2))
    with pytest.raises(ModelError, match="input_ids has shape"), pipeline.load(release) as loaded:
        loaded(inputs)
    inputs |= tf.AutoTokenizer.from_pretrained(assets)(captions(3), padding=padding, return_tensors="pt")
    assert_answers_as(model, release, inputs, 1e-5)


@pytest.mark.slow
def test_a_fault_in_one_tower_or_in_the_two_together_publishes_neither(fleet, in_process):
    model = add_clip(fleet, precisions=["fp16"])
    assert statuses(fleet.run()) == {"clip/cpu/fp16": "validated"}
    published = fleet.current("clip/cpu/fp16")

    # A fine-tune whose scores are the small difference of two large products.
    for projection, factor in ((model.text_projection, 1), (model.visual_projection, -0.9999)):
        projection.weight.data[16:] = factor * projection.weight.data[:16]
    model.save_pretrained(fleet.folder / "clip")
    report = fleet.run()
    assert (ran(report)["export"], ran(report)["bind"]) == (0, 2)
    [row] = report.variants
    assert (row.status, fleet.current("clip/cpu/fp16")) == ("rejected", published)
    assert row.error.startswith("Its graphs pass one by one, but together they miss the fp16 tolerance")

    (fleet.folder / "score.py").write_text("def is_text(outputs, _):\n    return 'text_embeds' in outputs\n")
    fleet.models["clip"]["tolerance"] = {"fp16": {"metric": {"function": "score.py:is_text", "min": 1}}}
    [row] = fleet.run().variants
    assert (row.status, fleet.current("clip/cpu/fp16")) == ("rejected", published)
    assert "The image graph: It misses" in row.error


@pytest.mark.slow
def test_the_scores_of_a_release_that_stays_are_measured_on_todays_data(fleet, in_process):
    model = add_clip(fleet, precisions=["fp16"], tolerance={"fp16": {"max_relative_error": 0.9}})
    # Its scores are the small difference of two large products, so only they lose much.
    for projection, factor in ((model.text_projection, 1), (model.visual_projection, -0.98)):
        projection.weight.data[16:] = factor * projection.weight.data[:16]
    model.save_pretrained(fleet.folder / "clip")
    assert statuses(fleet.run()) == {"clip/cpu/fp16": "validated"}

    fleet.models["clip"]["tolerance"] = {"fp16": {"max_relative_error": 0.005}}
    fleet.models["clip"]["keep_float"] = ["text_model.encoder.layers.0.mlp.fc1"]  # a successor of other files
    [row] = fleet.run().variants
    assert row.status == "rejected"
    assert "misses the tolerance on today's data: output logits_per_image" in row.deployed_error


def test_top1_agreement_is_asked_of_the_scores_and_not_of_the_vectors(fleet, in_process):
    model = add_clip(
        fleet, precisions=["fp16"], tolerance={"fp16": {"min_top1_agreement": 0.8, "search": False}}
    )
    # Each vector's largest values are then closer to each other than fp16 can tell.
    for projection in (model.text_projection, model.visual_projection):
        exact = projection.weight.data[16:].half().float()
        projection.weight.data = torch.cat([exact * (1 - 1e-5), exact])
    model.save_pretrained(fleet.folder / "clip")
    [row] = fleet.run().variants
    assert row.status == "validated", row.error
    with pipeline.load(fleet.out / row.release) as release:
        assert release.manifest.graphs["image"].metrics.outputs["image_embeds"].top1_agreement < 0.8


def test_outputs_cannot_choose_among_the_towers(stages, tmp_path):
    save_clip(tmp_path / "clip")
    with pytest.raises(ModelError, match=r"asks for text_embeds, but .* always published with all of"):
        stages.recipe(prepare, zoo_model(tmp_path / "clip", dims=DIMS, outputs=["text_embeds"]))


def test_one_image_and_one_text_are_enough_and_a_plan_foresees_the_work(fleet, in_process):
    add_clip(fleet, data={"validation": str(save_pairs(fleet.folder / "one", count=1))})
    assert statuses(fleet.run()) == {"clip/cpu/fp32": "validated"}
    save_clip(fleet.folder / "clip", seed=1)
    planned = Counter((row.graph, row.stage) for row in fleet.plan().to_run)
    assert planned[None, "check"] == planned["text", "bind"] == planned["image", "bind"] == 1


@pytest.mark.slow
def test_a_model_that_combines_its_towers_otherwise_is_refused(stages, tmp_path, monkeypatch):
    def squashed(self, input_ids, pixel_values, attention_mask):
        return {
            "logits_per_image": forward(self, input_ids, pixel_values, attention_mask).logits_per_image.tanh()
        }

    forward = tf.CLIPModel.forward
    save_clip(tmp_path / "clip")
    monkeypatch.setattr(tf.CLIPModel, "forward", squashed)
    with pytest.raises(ModelError, match="CLIPModel does not compute logits_per_image as a scale"):
        stages.recipe(prepare, zoo_model(tmp_path / "clip", dims=DIMS))
    # With no data, the texts were made up, and end where the model reads its answer.
    [made_up] = [stage for stage in stages.ran if stage.name == "samples" and stage.graph == "text"]
    ids = next(read_batches(stages.folder(stages.call(made_up)) / "validation")).arrays["input_ids"]
    assert set(ids[:, -1]) == {tf.AutoTokenizer.from_pretrained(tmp_path / "clip").eos_token_id}


def test_one_tower_alone_is_one_graph(tmp_path):
    model = save_clip(tmp_path / "clip")
    tf.CLIPVisionModelWithProjection(model.config.vision_config).save_pretrained(tmp_path / "vision")
    part = Source(tmp_path / "clip", loading=Loading(submodule="text_model"))
    assert graphs_of(Source(tmp_path / "clip")) == ("text", "image")
    assert graphs_of(part) == graphs_of(Source(tmp_path / "vision")) == ("model",)
    assert describe(part, Overrides(), tmp_path / "assets").profiles[0]["sequence"].max == TOKENS


def test_the_zoo_applies_to_the_graph_that_has_the_name(tmp_path):
    save_clip(tmp_path / "clip")
    overrides = Overrides(
        {"pixel_values": Input(dtype="float16", shape=("batch", 3, 16, 16))},
        tuple({"sequence": Dim(min=low, opt=low, max=low + 3)} for low in (2, 6)),
        Preprocess(mean=[0.25]),
    )
    text, image = (
        describe(Source(tmp_path / "clip", graph=graph), overrides, tmp_path / graph)
        for graph in ("text", "image")
    )
    assert [spec.name for spec in text.inputs] == ["input_ids", "attention_mask"]
    assert [profile["sequence"] for profile in text.profiles] == [DimRange(2, 2, 5), DimRange(6, 6, 9)]
    assert (image.inputs[0].dtype, len(image.profiles)) == ("float16", 1)
    assert list(tf.AutoImageProcessor.from_pretrained(tmp_path / "image/preprocess").image_mean) == [0.25]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (Overrides({"ids": Input(shape=("batch", 12))}), "ids, which neither tower of SiglipModel takes"),
        (Overrides({"input_ids": Input(shape=("batch", 8))}), "only for texts that are padded to 12 tokens"),
        (Overrides(dims=({"sequence": Dim(min=1, opt=2, max=3)},)), r"takes input_ids \[batch, 12\]"),
    ],
)
def test_what_the_text_tower_cannot_take_is_refused(tmp_path, overrides, message):
    save_siglip(tmp_path / "siglip")
    with pytest.raises(ModelError, match=message):
        describe(Source(tmp_path / "siglip", graph="text"), overrides, tmp_path / "assets")
