"""timm and transformers folders with a range of heights and widths."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as tf

from pipeline.conversion.checkpoint.describing import describe
from pipeline.conversion.checkpoint.description import Overrides
from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.zoo.schema import Dim
from tests.support.graphs import floats
from tests.support.models import assert_graph_matches, traced

SIDE = Dim(min=16, opt=32, max=50)
RANGE = Overrides(dims=({"batch": Dim(min=2, opt=2, max=2), "height": SIDE, "width": SIDE},))
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def save_timm(folder, name="test_vit", size=32, **arguments):
    module = timm.create_model(name, img_size=size, **arguments).eval()
    module.pretrained_cfg = {**module.pretrained_cfg, "input_size": (3, size, size)}
    timm.models.save_for_hf(
        module, folder, model_args={"img_size": size, **arguments}, safe_serialization=True
    )
    return module


def opened(folder, overrides=RANGE, graph=None):
    source = Source(folder, **({"graph": graph} if graph else {}))
    signature = describe(source, overrides, folder / f"assets-{graph}")
    return signature, load_network(source, signature)


def test_a_vision_transformer_takes_the_range_and_answers_as_before_at_its_own_size(tmp_path):
    module, x = save_timm(tmp_path, depth=1), floats(2, 3, 32, 32)
    signature, network = opened(tmp_path)
    assert signature.inputs[0].shape == (2, 3, "height", "width")
    expected = module(torch.tensor(x)).detach()
    np.testing.assert_allclose(network.run({"pixel_values": x})["logits"], expected, atol=1e-6)
    assert_graph_matches(traced(network, signature, tmp_path), network, signature, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "sides", "usual"),
    [
        (Overrides(dims=RANGE.dims, inherited_dims=("height", "width")), (32, 32), [32, 32]),
        (Overrides(dims=({"width": Dim(min=48, opt=64, max=96)},)), (32, "width"), [32, 48]),
    ],
)
def test_only_the_sides_in_a_models_own_dims_vary(tmp_path, overrides, sides, usual):
    save_timm(tmp_path, depth=1)
    assert describe(Source(tmp_path), overrides, tmp_path / "assets").inputs[0].shape[2:] == sides
    assert json.loads((tmp_path / "assets/preprocess/preprocess.json").read_text())["size"] == usual


def test_swin_pads_an_image_to_whole_patches(tmp_path):
    tiny = {"embed_dim": 8, "depths": (2,), "num_heads": (1,), "window_size": 4}
    module, x = save_timm(tmp_path, "swin_tiny_patch4_window7_224", **tiny), floats(2, 3, 29, 31)
    expected = module(torch.nn.functional.pad(torch.tensor(x), (0, 1, 0, 3))).detach()
    np.testing.assert_allclose(opened(tmp_path)[1].run({"pixel_values": x})["logits"], expected, atol=1e-6)


def test_a_model_that_has_one_size_says_so(tmp_path):
    save_timm(tmp_path / "mixer", "mixer_s16_224")
    with pytest.raises(ModelError, match=r"MlpMixer cannot take an image of height 16.*Remove `height`"):
        opened(tmp_path / "mixer")
    save_timm(tmp_path / "uneven", size=40, depth=1)
    with pytest.raises(ModelError, match="fills no patch"):
        opened(tmp_path / "uneven")


def test_the_image_tower_of_a_transformers_model_interpolates_its_positions(tmp_path):
    vision = {**TINY, "image_size": 32, "patch_size": 16}
    module = tf.CLIPModel(tf.CLIPConfig(text_config=TINY, vision_config=vision, projection_dim=4)).eval()
    module.save_pretrained(tmp_path)
    assert "height" not in opened(tmp_path, graph="text")[0].profiles[0]
    x = floats(2, 3, 48, 16)
    features = module.get_image_features(torch.tensor(x), interpolate_pos_encoding=True).pooler_output
    vectors = opened(tmp_path, graph="image")[1].run({"pixel_values": x})["image_embeds"]
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(features).detach(), atol=1e-6)
