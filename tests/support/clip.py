"""Tiny two-tower models with random weights, saved as transformers saves them, and data for them."""

import string

import numpy as np
import torch
import transformers as tf
from PIL import Image

TOKENS = 12
SIDE = 16
DIMS = {"batch": {"min": 1, "opt": 4, "max": 8}}

_LETTERS = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
_VOCABULARY = {token: index for index, token in enumerate([*_LETTERS, "<|startoftext|>", "<|endoftext|>"])}
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_END = len(_VOCABULARY) - 1
_TEXT = {
    "vocab_size": _END + 1,
    "max_position_embeddings": TOKENS,
    "bos_token_id": _END - 1,
    "eos_token_id": _END,
}
_TOWERS = {
    "text_config": {**_TINY, **_TEXT, "pad_token_id": _END},
    "vision_config": {**_TINY, "image_size": SIDE, "patch_size": 8},
}


def save_clip(folder, seed=0):
    """Returns the model. Its tokenizer makes a token of each letter."""
    torch.manual_seed(seed)
    model = tf.CLIPModel(tf.CLIPConfig(**_TOWERS, projection_dim=32))
    images = tf.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size={"height": SIDE, "width": SIDE})
    return _saved(folder, model, images, tf.CLIPTokenizer(_VOCABULARY, [], model_max_length=TOKENS))


def save_trained_clip(folder):
    """It has learnt `add_clip`'s validation pairs. A random model's best text would be a matter of chance."""
    model = save_clip(folder)
    pairs, optimizer = (
        processed(folder, captions(16, 1), pictures(16, 1)),
        torch.optim.Adam(model.parameters()),
    )
    for _ in range(40):
        optimizer.zero_grad()
        model(**pairs, return_loss=True).loss.backward()
        optimizer.step()
    return _saved(folder, model)


def save_siglip(folder):
    torch.manual_seed(0)
    model = tf.SiglipModel(tf.SiglipConfig(**_TOWERS))
    model.logit_scale.data.fill_(2.5)
    model.logit_bias.data.fill_(-3)
    images = tf.SiglipImageProcessor(size={"height": SIDE, "width": SIDE})
    return _saved(folder, model, images, tf.CLIPTokenizer(_VOCABULARY, [], model_input_names=["input_ids"]))


def _saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return parts[0].eval()


def pictures(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        Image.fromarray(generator.integers(0, 256, (3, 4, 3), np.uint8)).resize((24, 20))
        for _ in range(count)
    ]


def captions(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        "".join(generator.choice(list(string.ascii_lowercase), 4 + number % 3)) for number in range(count)
    ]


def save_pairs(folder, count=24, seed=0):
    """A folder of images, with their captions in one text file."""
    folder.mkdir(parents=True)
    for number, picture in enumerate(pictures(count, seed)):
        picture.save(folder / f"{number:03}.png")
    (folder / "captions.txt").write_text("\n".join(captions(count, seed)))
    return folder


def add_clip(fleet, name="clip", save=save_clip, **keys):
    """Puts a model with both sets of data in the fleet's zoo, and returns the PyTorch model."""
    data = {}
    for seed, (part, count) in enumerate((("calibration", 64), ("validation", 16))):
        data[part] = str(save_pairs(fleet.folder / f"{name}-{part}", count, seed))
    fleet.models[name] = {"name": name, "source": name, "dims": DIMS, "data": data, **keys}
    return save(fleet.folder / name)


def processed(folder, texts, images, padding=True):
    """The inputs for a release of the model in `folder`, as its users make them."""
    tokens = tf.AutoTokenizer.from_pretrained(folder)(
        texts, padding=padding, max_length=None, return_tensors="pt"
    )
    return {**tokens, **tf.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")}
