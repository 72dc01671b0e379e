"""transformers folders: the class that config.json names, loaded with every weight accounted for."""

import math
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pipeline.conversion.checkpoint.formats import sentence_embedding
from pipeline.conversion.checkpoint.locating import find_checkpoint, read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.conversion.checkpoint.weights.assigning import mismatch
from pipeline.conversion.checkpoint.weights.checkpoints import read_checkpoint
from pipeline.conversion.checkpoint.weights.state_dicts import is_counter, unwrapped_state
from pipeline.core.errors import ModelError, import_extra

# Parts that many checkpoints have or lack whatever their task: a sentence pooler, and pretraining's.
_OPTIONAL_PARTS = frozenset({"pooler", "masked_spec_embed", "mask_token", "seq_relationship"})
# Buffers that older releases saved, and that are now computed.
_COMPUTED = frozenset({"position_ids", "token_type_ids", "masked_bias", "inv_freq"})


def library() -> ModuleType:
    return import_extra("transformers", "hub", "A transformers model")


def read_config(source: Source) -> Any:
    file = source.folder / CONFIG_FILE
    raw, trusted = read_json(file), source.loading.trust_remote_code
    # transformers would quietly use a class of its own with the same name, which may compute something else.
    if not trusted and _remote_classes(raw):
        raise ModelError(
            f"{file} names code that comes with the model ({', '.join(_remote_classes(raw).values())})",
            "If you have read that code and trust it, set `trust_remote_code: true` on this model.",
        )
    if raw.get("quantization_config"):
        raise ModelError(
            f"{source.folder} holds weights packed by a quantization library",
            "Save the model in a float dtype. For an adapter, set `base:` to such a model.",
        )
    try:
        config = library().AutoConfig.from_pretrained(source.folder, trust_remote_code=trusted)
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(
            f"transformers cannot use {file}: {str(error).partition('. ')[0]}",
            "Upgrade transformers, or set `architecture:` and `inputs:`.",
        ) from error
    config.use_cache = False  # one forward pass, with no past keys and values going in or out
    config.return_dict = True
    return config


def model_class(source: Source, config: Any) -> Any:
    transformers = library()
    named = (config.architectures or [""])[0]
    headless = not named or sentence_embedding.is_present(source.folder)
    if remote := _remote_classes(config.to_dict()):
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        by_name = {reference.rpartition(".")[2]: reference for reference in remote.values()}
        if reference := remote.get("AutoModel") if headless else by_name.get(named):
            return get_class_from_dynamic_module(reference, source.folder)
    if headless:
        text_encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        use_encoder = sentence_embedding.is_present(source.folder) and type(config) in text_encoders
        found = (text_encoders if use_encoder else transformers.MODEL_MAPPING).get(type(config), None)
    else:
        # Older folders of seq2seq models have the name that the class once had.
        found = getattr(transformers, named, None) or getattr(
            transformers, named.replace("WithLMHeadModel", "ForConditionalGeneration"), None
        )
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ModelError(
            f"{source.folder / CONFIG_FILE} names {named or config.model_type}, "
            f"which is not a model of transformers {transformers.__version__}",
            "Correct its `architectures`, upgrade transformers, or set `architecture:` and `inputs:`.",
        )
    return found


def submodule_path(module: Any, wanted: str) -> str:
    """`encoder` also finds `model.encoder`: a task's head wraps the base model under a name of its own."""
    own = hasattr(module, wanted.partition(".")[0]) or module.base_model is module
    return wanted if own else f"{module.base_model_prefix}.{wanted}"


def load(source: Source) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The model, and those of its tensors that the checkpoint may lack as long as nothing uses them."""
    file, state = read_state(source)
    module, report = from_state(source, state, read_config(source))
    _refuse_mismatch(module, report, source, file)
    own = module.state_dict(keep_vars=True)
    absent = {name: own[name] for name in report["missing_keys"] if own[name].is_floating_point()}
    for tensor in absent.values():
        tensor.data.fill_(math.nan)
    return module, absent


def build(source: Source) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """As `load`, with weights drawn at random."""
    logging = library().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list every weight as missing
    try:
        return from_state(source, {}, read_config(source))[0], {}
    finally:
        logging.set_verbosity(verbosity)


def read_state(source: Source) -> tuple[Path, dict[str, torch.Tensor]]:
    file, key = find_checkpoint(source)
    return file, unwrapped_state(read_checkpoint(file, source.loading.trust_pickle), key, file)


def from_state(source: Source, state: dict[str, torch.Tensor], config: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the weights that did not fit."""
    cls = model_class(source, config)
    try:
        return cls.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            # Each part takes PyTorch's attention if it can. config.json may ask for one with no ONNX form.
            attn_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused by us
        )
    except ValueError as error:
        raise ModelError(
            f"transformers cannot build {cls.__name__} from {source.folder / CONFIG_FILE}: {error}",
            "Correct it, or save the model again.",
        ) from error


def _refuse_mismatch(module: Any, report: dict[str, Any], source: Source, file: Path) -> None:
    submodule = source.loading.submodule
    kept = f"{submodule_path(module, submodule)}." if submodule else ""
    missing = [name for name in sorted(report["missing_keys"]) if name.startswith(kept) and matters(name)]
    unexpected = unexpected_in(report)
    if module.base_model is module and sentence_embedding.is_present(source.folder):
        # The embedding is by definition computed without the heads that the checkpoint may have.
        prefix = f"{module.base_model_prefix}."
        unexpected = [name for name in unexpected if hasattr(module, name.removeprefix(prefix).split(".")[0])]
    misfits = [
        f"{name} is {list(saved)} in the checkpoint and {list(own)} in the model"
        for name, saved, own in sorted(report["mismatched_keys"])
    ]
    if missing or unexpected or misfits:
        remedy = f"{CONFIG_FILE} describes another {type(module).__name__}: save both with save_pretrained."
        raise mismatch(file, missing, unexpected, misfits, remedy)


def unexpected_in(report: dict[str, Any]) -> list[str]:
    extra = sorted(report["unexpected_keys"])
    return [name for name in extra if matters(name) and name.rpartition(".")[2] not in _COMPUTED]


def matters(name: str) -> bool:
    return not is_counter(name) and _OPTIONAL_PARTS.isdisjoint(name.split("."))


def _remote_classes(config: dict[str, Any]) -> dict[str, str]:
    return {auto: str(name) for auto, name in (config.get("auto_map") or {}).items() if "Model" in auto}
