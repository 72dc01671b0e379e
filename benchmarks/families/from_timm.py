"""timm's families, each as the folder that `save_for_hf` writes."""

from pathlib import Path

import timm
import torch

from families.saved import SAMPLES, Saved, enliven

_ONE_EACH = (1, 1, 1, 1)
_WIDTHS = (16, 32, 32, 64)
_VIT = {"img_size": 64, "depth": 1, "embed_dim": 32, "num_heads": 2}
_SWIN = {"img_size": 64, "depths": (2, 1), "embed_dim": 16, "num_heads": (2, 2), "window_size": 4}
_RESNET = {"layers": _ONE_EACH, "channels": (16, 16, 32, 32)}
_THIN = {"channel_multiplier": 0.25, "depth_multiplier": 0.1}
_MAXVIT = {"img_size": 64, "depths": (1, 1), "embed_dim": (32, 64), "stem_width": 16}

# An architecture of each family, and the `model_args` that make it small.
FAMILIES: dict[str, dict] = {
    "resnet50": _RESNET,
    "vit_base_patch16_224": _VIT,
    "mobilenetv3_small_050": {},
    "efficientnet_b0": {},
    "convnext_tiny": {"depths": _ONE_EACH, "dims": _WIDTHS},
    "swin_tiny_patch4_window7_224": _SWIN,
    "deit_tiny_distilled_patch16_224": _VIT,
    "beit_base_patch16_224": _VIT,
    "eva02_tiny_patch14_224": _VIT | {"patch_size": 16},
    "tf_efficientnetv2_b0": _THIN,
    "mobilenetv2_035": {"depth_multiplier": 0.1},
    "mobilenetv4_conv_small_035": {},
    "regnety_002": {},
    "densenet121": {"block_config": (2, 2), "growth_rate": 8},
    "vgg11": {"mlp_ratio": 0.125},
    "inception_v3": {},
    "seresnext26d_32x4d": {"layers": _ONE_EACH, "channels": (32, 32, 32, 32), "cardinality": 4},
    "resnest14d": _RESNET,
    "res2net50_26w_4s": _RESNET,
    "resnetv2_50d_gn": {"layers": _ONE_EACH, "channels": (128, 128, 128, 128)},
    "test_nfnet": {},
    "convnextv2_atto": {"depths": _ONE_EACH, "dims": _WIDTHS},
    "swinv2_tiny_window8_256": _SWIN,
    "maxvit_pico_rw_256": _MAXVIT,
    "coatnet_pico_rw_224": _MAXVIT | {"depths": _ONE_EACH, "embed_dim": (32, 32, 64, 64)},
    "mobilevit_xxs": {},
    "levit_128s": {"img_size": 64, "depth": (1, 1, 1)},
    "mixer_s16_224": {"img_size": 64},
    "poolformer_s12": {},
    "pvt_v2_b0": {"depths": _ONE_EACH},
    "xcit_nano_12_p16_224": _VIT | {"cls_attn_layers": 1},
    "ghostnet_050": {},
    "edgenext_xx_small": {"depths": _ONE_EACH},
    "fastvit_t8": {"layers": _ONE_EACH, "embed_dims": (16, 32, 64, 128)},
}
_LARGER = {"inception_v3": 75}  # the least that it takes


def save(name: str, folder: Path) -> Saved:
    arguments, size = FAMILIES[name], _LARGER.get(name, 64)
    module = timm.create_model(name, num_classes=10, **arguments)
    module.pretrained_cfg["input_size"] = (3, size, size)
    samples = {"pixel_values": torch.randn(SAMPLES, 3, size, size)}
    enliven(module, samples)
    timm.models.save_for_hf(module, folder, model_args=arguments, safe_serialization=True)
    return Saved(module, samples, {"source": str(folder)})
