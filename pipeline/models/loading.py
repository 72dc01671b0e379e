"""From any PyTorch source to a module in eval mode and fp32, with its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from pipeline.errors import ModelError
from pipeline.models import exported_program, factory, sentence_embedding, timm_folder, transformers_folder
from pipeline.models.checkpoints import read_checkpoint
from pipeline.models.files import find_checkpoint, first_few
from pipeline.models.kinds import Kind, kind_of, no_architecture
from pipeline.models.network import Network, find_submodule
from pipeline.models.outputs import UNNAMED
from pipeline.models.source import Source
from pipeline.models.state_dicts import select
from pipeline.models.weights import load_weights
from pipeline.tensors.signature import Signature


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def load_network(source: Source, signature: Signature, outputs: Sequence[str | int] = ()) -> Network:
    kind = kind_of(source)
    module, unsaved = _load_module(source, kind)
    path = source.loading.submodule or ""
    if path and kind is Kind.TRANSFORMERS:
        path = transformers_folder.submodule_path(module, path)
    if kind is not Kind.EXPORTED_PROGRAM:
        module.eval()
    pooled = kind is Kind.TRANSFORMERS and not path and sentence_embedding.is_present(source.folder)
    network = Network(
        find_submodule(module, path) if path else module,
        [spec.name for spec in signature.inputs],
        outputs,
        path=path,
        sentence_embedding=sentence_embedding.load(source).eval() if pooled else None,
        default_output=timm_folder.output_name(module) if kind is Kind.TIMM and not path else UNNAMED,
        unsaved=unsaved,
    )
    _widen_to_fp32(network)
    _refuse_nan(network)
    return network


def _load_module(source: Source, kind: Kind) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """The module, and those of its tensors that have no saved value."""
    if kind is Kind.TRANSFORMERS:
        return transformers_folder.load(source)
    if kind in (Kind.FACTORY, Kind.TIMM):
        module, unsaved = factory.build(source.factory) if source.factory else (timm_folder.build(source), {})
        load_weights(module, source)
        return module, unsaved
    file, key = find_checkpoint(source)
    if kind is Kind.EXPORTED_PROGRAM:
        return exported_program.load(file, source.loading.trust_pickle), {}
    saved = read_checkpoint(file, source.loading.trust_pickle)
    saved = select(saved, key, file) if key else saved
    if not isinstance(saved, nn.Module):
        raise no_architecture(file)
    return factory.unwrapped(saved), {}


def _widen_to_fp32(network: Network) -> None:
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()


def _refuse_nan(network: Network) -> None:
    unsaved = {id(tensor) for tensor in network.unsaved().values()}
    broken = [
        network.users_path(name)
        for name, weight in network.named_parameters()
        if id(weight) not in unsaved
        and weight.numel()
        and weight.is_floating_point()
        and weight.max().isnan()
    ]
    if broken:
        raise ModelError(
            f"The checkpoint has NaN in {first_few(broken)}", "Use one from before the training diverged."
        )
