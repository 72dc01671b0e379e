"""Tiny detectors of transformers, saved with their processors."""

import numpy as np
import torch
import transformers as tf
from PIL import Image
from skimage import data

_BY_EDGE = {"size": {"shortest_edge": 64, "longest_edge": 96}}
_SQUARE = {"size": {"height": 64, "width": 64}}
_HEADS = {"num_labels": 5, "num_queries": 12, "d_model": 32, "decoder_layers": 2, "encoder_layers": 1}
_HEADS |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("attention_heads", 2), ("ffn_dim", 32))
}


def _resnet(*stages):
    return tf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 3, depths=[1] * 3, layer_type="basic", out_indices=list(stages)
    )


def _real_time(config, **more):
    sizes = {"encoder_in_channels": [8, 8], "decoder_in_channels": [32, 32], "encoder_hidden_dim": 32}
    levels = {"feat_strides": [8, 16], "num_feature_levels": 2, "encode_proj_layers": [1]}
    return config(backbone_config=_resnet(2, 3), **_HEADS, **sizes, **levels, **more)


def _yolos():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    return tf.YolosConfig(**sizes, image_size=[64, 96], num_detection_tokens=12, num_labels=5)


FAMILIES = {
    "detr": (lambda: tf.DetrConfig(backbone_config=_resnet(3), **_HEADS), "Detr", _BY_EDGE),
    "table": (lambda: tf.TableTransformerConfig(backbone_config=_resnet(3), **_HEADS), "Detr", _BY_EDGE),
    "conditional": (
        lambda: tf.ConditionalDetrConfig(backbone_config=_resnet(3), **_HEADS),
        "ConditionalDetr",
        _BY_EDGE,
    ),
    "deformable": (
        lambda: tf.DeformableDetrConfig(backbone_config=_resnet(2, 3), num_feature_levels=2, **_HEADS),
        "DeformableDetr",
        _BY_EDGE,
    ),
    "yolos": (_yolos, "Yolos", _BY_EDGE),
    "rt-detr": (lambda: _real_time(tf.RTDetrConfig), "RTDetr", _SQUARE),
    "d-fine": (lambda: _real_time(tf.DFineConfig), "RTDetr", _SQUARE),
}


def save_detector(folder, family):
    """With weights by which the image and the query change the answer, unlike the library's own."""
    config, processor_name, settings = FAMILIES[family]
    torch.manual_seed(0)
    model = tf.AutoModelForObjectDetection.from_config(config()).eval()
    for name, weight in model.named_parameters():
        if "query_position" in name or "detection_tokens" in name:
            torch.nn.init.normal_(weight, std=2)
        elif weight.ndim > 1:
            gain = 3 if "class_labels_classifier" in name else 1  # so that some queries are sure of a class
            torch.nn.init.normal_(weight, std=gain * weight[0].numel() ** -0.5)
    processor = getattr(tf, f"{processor_name}ImageProcessor")(**settings)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def photos(count):
    """Parts of real ones, in three shapes."""
    random, wholes = np.random.default_rng(0), (data.astronaut(), data.chelsea(), data.coffee())
    for index in range(count):
        (top, left), (height, width) = (
            random.integers(0, 140, 2),
            ((120, 160), (160, 120), (128, 128))[index % 3],
        )
        yield Image.fromarray(wholes[random.integers(3)][top : top + height, left : left + width])
