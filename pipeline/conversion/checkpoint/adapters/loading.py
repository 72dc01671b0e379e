"""The module of a transformers folder, with its adapter if it has one."""

import torch
from safetensors.torch import load_file

from pipeline.conversion.checkpoint.adapters import attaching
from pipeline.conversion.checkpoint.adapters.files import ADAPTER_FOLDER, LAYOUT_FILE, MERGED_FILE
from pipeline.conversion.checkpoint.adapters.heads import State
from pipeline.conversion.checkpoint.adapters.layout import Layout, untie
from pipeline.conversion.checkpoint.formats import transformers_folder
from pipeline.conversion.checkpoint.source import Source


def load_transformer(source: Source, with_weights: bool = True) -> tuple[torch.nn.Module, State]:
    """The model, and those of its tensors that no file holds, which nothing may use."""
    if not (source.folder / LAYOUT_FILE).is_file():
        return (transformers_folder.load if with_weights else transformers_folder.build)(source)
    layout = Layout.read(source.folder)
    if not with_weights:
        module = transformers_folder.build(source)[0]
        untie(module, layout.untied)
        return module, {}
    module = _merged(source, layout) if source.is_merged else _unmerged(source, layout)
    return module, attaching.without_values(module.state_dict(keep_vars=True))


def _merged(source: Source, layout: Layout) -> torch.nn.Module:
    """A module that peft has never touched, so that it is what the template was traced from."""
    module = attaching.load_base(source, transformers_folder.read_config(source))
    untie(module, layout.untied)
    own = module.state_dict(keep_vars=True)
    for name, tensor in load_file(source.folder / MERGED_FILE).items():
        own[name].data = tensor
    return module


def _unmerged(source: Source, layout: Layout) -> torch.nn.Module:
    """From the user's own files, so that a fault of the merge shows as a difference."""
    config, adapter = transformers_folder.read_config(source), source.folder / ADAPTER_FOLDER
    if layout.base_vocabulary:
        config.get_text_config().vocab_size = layout.base_vocabulary
    state = attaching.read_weights(adapter, source.loading.trust_pickle)
    return attaching.attach(attaching.load_base(source, config), adapter, state).get_base_model()
