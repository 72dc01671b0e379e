"""CLIP and its kin: transformers folders whose class has a tower for texts and one for images."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from pipeline.conversion.checkpoint.description import SEQUENCE, Description, Overrides
from pipeline.conversion.checkpoint.formats import sentence_embedding, transformers_inputs
from pipeline.conversion.checkpoint.formats.transformers_folder import model_class, read_config
from pipeline.conversion.checkpoint.module.arguments import Call
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.checkpoint.tokenizer_files import open_tokenizer
from pipeline.core.errors import ModelError
from pipeline.core.signature import SIDES, dims_in
from pipeline.core.tasks import TwoTowers
from pipeline.runtime.preprocess.settings import TextSettings

_OUTPUTS = ("text_embeds", "image_embeds", "logits_per_image")
ONE_TOWER = "Convert one tower with `submodule:`, or set `architecture:` to a factory that builds the model."


def is_present(source: Source) -> bool:
    """Of a transformers folder. It reads no weights."""
    if source.loading.submodule or sentence_embedding.is_present(source.folder):
        return False
    config = read_config(source)
    cls = model_class(source, config)
    if not all(hasattr(cls, _method(graph)) for graph in TwoTowers.graphs):
        return False
    with torch.device("meta"):
        return isinstance(getattr(cls(config), "logit_scale", None), Tensor)


def task_of(module: Any) -> TwoTowers:
    """The checkpoint keeps the logarithm of the scale."""
    bias = getattr(module, "logit_bias", None)
    return TwoTowers(module.logit_scale.detach().exp().item(), 0.0 if bias is None else bias.item())


def tower(graph: str, outputs: Sequence[str | int] = ()) -> Call:
    """Calls one tower of the whole module, for vectors of length 1."""
    if outputs and set(outputs) != set(_OUTPUTS):
        raise ModelError(
            f"`outputs` asks for {', '.join(map(str, outputs))}, but a model with two towers is always "
            f"published with all of {', '.join(_OUTPUTS)}",
            "Remove `outputs`. To publish one tower, or other outputs of it, name it with `submodule:`.",
        )

    def call(module: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        features = getattr(module, _method(graph))(**inputs)
        vectors = features if isinstance(features, Tensor) else features.pooler_output
        return {f"{graph}_embeds": vectors / vectors.square().sum(-1, keepdim=True).sqrt()}

    return call


def own_overrides(overrides: Overrides, graph: str) -> Overrides:
    """What the zoo says of this tower. It need not have the other's dims."""
    is_text = graph == "text"
    others = (
        *dims_in(axis for spec in overrides.specs() for axis in spec.shape),
        *(SIDES if is_text else [SEQUENCE]),
    )
    return Overrides(
        {name: given for name, given in overrides.inputs.items() if name.startswith("pixel") != is_text},
        overrides.dims,
        None if is_text else overrides.preprocess,
        overrides.tokenizer if is_text else None,
        (*overrides.inherited_dims, *others),
    )


def describe(source: Source, overrides: Overrides, folder: Path) -> Description:
    """Saves the tokenizer or the image processor to `folder`."""
    config = read_config(source)
    cls = model_class(source, config)
    method = getattr(cls, _method(source.graph))
    if unknown := overrides.inputs.keys() - inspect.signature(method).parameters.keys():
        raise ModelError(
            f"`inputs` has {', '.join(sorted(unknown))}, which neither tower of {cls.__name__} takes",
            "Use its own names, such as input_ids, attention_mask and pixel_values.",
        )
    if source.graph == "image":
        return transformers_inputs.image(source, overrides, getattr(config, "vision_config", config), folder)
    found = transformers_inputs.text(source, overrides, config, method, folder)
    settings = found.preprocess if isinstance(found.preprocess, TextSettings) else None
    origin, trusted = overrides.tokenizer or source.folder, source.loading.trust_remote_code
    if not _depends_on_padding(cls, config, [spec.name for spec in found.inputs]):
        end = settings and open_tokenizer(origin, trusted).eos_token_id
        return replace(found, preprocess=settings and msgspec.structs.replace(settings, end_token_id=end))
    length = found.dims[SEQUENCE].max
    if any(spec.shape[1:] != (length,) for spec in overrides.specs()):
        raise ModelError(
            f"{cls.__name__} gives its trained answers only for texts that are padded to {length} tokens",
            f"Give its text inputs the shape [batch, {length}], or take them out of `inputs`.",
        )
    if settings:  # so that `padding="max_length"` gives that length
        side = transformers_inputs.save_tokenizer(origin, folder, trusted, length).padding_side
        settings = msgspec.structs.replace(settings, padding="max_length", padding_side=side)
    return replace(
        found,
        inputs=tuple(replace(spec, shape=(spec.shape[0], length)) for spec in found.inputs),
        preprocess=settings,
    )


def _depends_on_padding(cls: Any, config: Any, inputs: list[str]) -> bool:
    """SigLIP reads its answer at the last position, be it padding or not. One random layer shows that."""
    config = copy.deepcopy(config)
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name), "num_hidden_layers"):
            part.num_hidden_layers = 1
    text = config.get_text_config()
    end = text.eos_token_id if isinstance(getattr(text, "eos_token_id", None), int) else 0
    ids = torch.tensor([[text.vocab_size - 1, min(end, text.vocab_size - 1), 0]])
    padded = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 0]]), "token_type_ids": 0 * ids}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module, call = cls(config).float().eval(), tower("text")
            short, long = (call(module, {name: padded[name][:, :n] for name in inputs}) for n in (2, 3))
        return not torch.allclose(short["text_embeds"], long["text_embeds"], atol=1e-4)
    except Exception as error:
        cause = f"The text tower of {cls.__name__} does not give one vector for a text: {located(error)}"
        raise ModelError(cause, ONE_TOWER) from error


def _method(graph: str) -> str:
    return f"get_{graph}_features"
