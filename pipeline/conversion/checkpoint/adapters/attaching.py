"""An adapter on its base, as peft runs it unmerged, with every weight accounted for."""

import dataclasses
import math
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from pipeline.conversion.checkpoint.adapters.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pipeline.conversion.checkpoint.adapters.heads import PEFT_PREFIX, State, label_weights, saved_vocabulary
from pipeline.conversion.checkpoint.adapters.settings import SAVE_AGAIN, options_for_peft
from pipeline.conversion.checkpoint.formats import transformers_folder
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.checkpoint.weights.assigning import mismatch
from pipeline.conversion.checkpoint.weights.checkpoints import read_checkpoint
from pipeline.core.errors import ModelError, import_extra
from pipeline.core.wording import some_of

_SAVED_TWICE = frozenset({"modules_to_save", "trainable_tokens_delta"})
_OTHER_BASE = "Set `base:` to the model that it was trained on, and check its task_type."


def library() -> ModuleType:
    return import_extra("peft", "hub", "An adapter")


def weights_file(adapter: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (adapter / name).is_file():
            return adapter / name
    raise ModelError(f"{adapter} has no {ADAPTER_WEIGHTS[0]}", "Upload all of the adapter's files.")


def read_weights(adapter: Path, trust_pickle: bool) -> State:
    state = read_checkpoint(file := weights_file(adapter), trust_pickle)
    is_state = isinstance(state, dict) and all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in state.items()
    )
    if not (is_state and state):
        raise ModelError(f"{file} does not hold an adapter's weights", SAVE_AGAIN)
    if broken := [name for name, tensor in state.items() if not tensor.float().isfinite().all()]:
        raise ModelError(
            f"{file} has NaN or infinity in {some_of(broken, 5)}",
            "Use one from before the training diverged.",
        )
    return {PEFT_PREFIX + name.removeprefix(PEFT_PREFIX): tensor for name, tensor in state.items()}


def load_base(base: Source, config: Any) -> Any:
    """With NaN for all that its checkpoint does not hold, so that nothing random can pass for trained."""
    file, state = transformers_folder.read_state(base)
    module, report = transformers_folder.from_state(base, state, config)
    # A head that the adapter's task has no use for is left behind, but no part of the body.
    prefix = f"{module.base_model_prefix}."
    unexpected = [
        name
        for name in transformers_folder.unexpected_in(report)
        if hasattr(module.base_model, name.removeprefix(prefix).split(".")[0])
    ]
    if unexpected:
        raise mismatch(file, [], unexpected, [], "Save the base again with save_pretrained.")
    own = module.state_dict()
    for name in (*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])):
        if own[name].is_floating_point():
            own[name].fill_(math.nan)
    return module


def attach(module: Any, adapter: Path, state: State) -> Any:
    """Changes `module` in place, and returns peft's wrapper of it."""
    if rows := saved_vocabulary(module, state):
        _resize(module, rows)
    peft, file = library(), weights_file(adapter)
    known = {weight.data_ptr() for weight in module.parameters()}
    try:
        wrapped = peft.get_peft_model(module, _peft_config(adapter))
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, re.error) as error:
        raise ModelError(
            f"peft cannot apply {adapter / ADAPTER_CONFIG} to {type(module).__name__}: {str(error)[:400]}",
            f"{_OTHER_BASE} Or else: {SAVE_AGAIN}",
        ) from error
    for weight in wrapped.parameters():
        if weight.requires_grad and weight.data_ptr() not in known:
            weight.data.fill_(math.nan)
    try:
        unexpected = peft.set_peft_model_state_dict(wrapped, state).unexpected_keys
    except KeyError as error:
        raise mismatch(file, [_shown(str(error.args[0]))], [], [], _OTHER_BASE) from error
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ModelError(f"{file} does not fit the model: {cause}", _OTHER_BASE) from error
    added = {name: weight for name, weight in wrapped.named_parameters() if weight.data_ptr() not in known}
    missing = [name for name in without_values(added) if ".original_module." not in name]
    unexpected = _without_copies([_shown(name) for name in unexpected], state)
    if missing or unexpected:
        raise mismatch(file, map(_shown, missing), unexpected, [], _OTHER_BASE)
    return wrapped.eval()


def without_values(tensors: State) -> State:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.is_floating_point() and tensor.numel() and tensor.max().isnan()
    }


def forget_head(module: Any) -> None:
    """For a base whose own head, of the same name and size, was trained for another task."""
    for name in label_weights(type(module), module.config):
        module.get_parameter(name).data.fill_(math.nan)


def _without_copies(unused: list[str], state: State) -> list[str]:
    """With resized embeddings, peft saves some tensors a second time, under names that it does not load."""
    saved = {_shown(name): tensor for name, tensor in state.items()}
    used = [tensor for name, tensor in saved.items() if name not in unused]
    twice = [name for name in unused if name in saved and not _SAVED_TWICE.isdisjoint(name.split("."))]
    copies = {name for name in twice if any(torch.equal(saved[name], tensor) for tensor in used)}
    return [name for name in unused if name not in copies]


def _resize(module: Any, rows: int) -> None:
    before = module.get_input_embeddings().num_embeddings
    module.resize_token_embeddings(rows, mean_resizing=False)
    for layer in filter(None, (module.get_input_embeddings(), module.get_output_embeddings())):
        layer.weight.data[before:] = math.nan


def _peft_config(adapter: Path) -> Any:
    options = options_for_peft(adapter)
    cls = library().PEFT_TYPE_TO_CONFIG_MAPPING[options["peft_type"]]
    known = {field.name for field in dataclasses.fields(cls)}
    # peft would go on without them, and compute something else than was trained.
    if unknown := [key for key, value in options.items() if value and key not in known]:
        raise ModelError(
            f"{adapter / ADAPTER_CONFIG} sets {some_of(unknown, 5)}, "
            f"which peft {library().__version__} does not know",
            "Upgrade peft, or remove what is not an option of it.",
        )
    # Only while it is trainable does a weight show that the adapter has to bring it.
    return cls(**{key: value for key, value in options.items() if key in known} | {"inference_mode": False})


def _shown(name: str) -> str:
    return name.removeprefix(PEFT_PREFIX).replace(".default", "")
