"""From any PyTorch source to a module in eval mode and fp32, with its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from pipeline.conversion.checkpoint.adapters.loading import load_transformer
from pipeline.conversion.checkpoint.detection.image_inputs import is_detector
from pipeline.conversion.checkpoint.detection.queries import decoding_of, with_detections
from pipeline.conversion.checkpoint.formats import (
    exported_program,
    sentence_embedding,
    timm_folder,
    transformers_folder,
    two_towers,
)
from pipeline.conversion.checkpoint.formats.transformers_inputs import image_processor
from pipeline.conversion.checkpoint.kinds import FOLDER_KINDS, Kind, kind_of, no_architecture
from pipeline.conversion.checkpoint.locating import find_checkpoint
from pipeline.conversion.checkpoint.module import factory, image_sizes, quantized
from pipeline.conversion.checkpoint.module.arguments import Call, call_by_name
from pipeline.conversion.checkpoint.module.network import Network, find_submodule
from pipeline.conversion.checkpoint.module.outputs import UNNAMED
from pipeline.conversion.checkpoint.module.reads import TensorReads
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.checkpoint.weights.assigning import load_weights
from pipeline.conversion.checkpoint.weights.checkpoints import read_checkpoint
from pipeline.conversion.checkpoint.weights.drawing import without_drawing_weights
from pipeline.conversion.checkpoint.weights.state_dicts import select
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH, TwoTowers
from pipeline.core.wording import some_of


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def load_network(
    source: Source, signature: Signature, outputs: Sequence[str | int] = (), *, with_weights: bool = True
) -> Network:
    """Without weights, no checkpoint is read, and the factory's or folder's module is only a template."""
    network = _make(source, signature, outputs, with_weights)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    if with_weights:
        _refuse_nan(network)
        if kind_of(source) in FOLDER_KINDS:
            image_sizes.require_range(network, signature)
    return network


def _make(source: Source, signature: Signature, outputs: Sequence[str | int], with_weights: bool) -> Network:
    kind, path = kind_of(source), source.loading.submodule or ""
    inputs = [spec.name for spec in signature.inputs]
    unsaved: dict[str, torch.Tensor] = {}
    elsewhere: set[int] = set()
    call, pooling, output_name = None, None, UNNAMED
    if source.factory:
        module, unsaved = factory.build(source.factory)
    elif kind is Kind.TIMM:
        with without_drawing_weights() if with_weights else nullcontext():
            module = timm_folder.build(source, signature)
        if not path:
            output_name = "logits" if getattr(module, "num_classes", 0) else "features"
    elif kind is Kind.TRANSFORMERS:
        module, unsaved = load_transformer(source, with_weights)
        image_sizes.interpolate_positions(module, signature)
        if source.graph in TwoTowers.graphs:
            call, outputs = two_towers.tower(source.graph, outputs), ()
        elif source.loading.task or source.graph != ONLY_GRAPH:
            call, elsewhere = _with_cache(module, source.graph, outputs)
        elif path:
            path = transformers_folder.submodule_path(module, path)
        elif sentence_embedding.is_present(source.folder):
            pooling = sentence_embedding.load(source, with_weights).eval()
        elif is_detector(type(module)) and (decoding := decoding_of(image_processor(source))):
            call = with_detections(call_by_name(module, tuple(inputs)), decoding, keeps_all=bool(outputs))
    elif kind is Kind.EXPORTED_PROGRAM:
        module, call = exported_program.load(source)
        return Network(module, inputs, outputs, call=call)
    else:
        module = _saved_module(source)
    if with_weights and kind in (Kind.FACTORY, Kind.TIMM):
        load_weights(module, source)
    with TensorReads() as read:
        module.eval()
    quantized.prepare(module)
    return Network(
        find_submodule(module, path) if path else module,
        inputs,
        outputs,
        path=path,
        call=call,
        sentence_embedding=pooling,
        default_output=output_name,
        unsaved=unsaved,
        folded=read.ids,
        is_tower=source.graph in TwoTowers.graphs,
        elsewhere=elsewhere,
    )


def _with_cache(module: nn.Module, graph: str, outputs: Sequence[str | int]) -> tuple[Call, set[int]]:
    """How to call a model that generates, and the ids of the weights that its other graphs answer for."""
    from pipeline.conversion.checkpoint.generation import decoder  # which imports transformers
    from pipeline.conversion.checkpoint.generation.encoder_decoder_calls import call_of, weights_elsewhere

    if graph == ONLY_GRAPH:
        return decoder.with_cache(module, outputs), set()
    return call_of(graph, outputs), weights_elsewhere(module, graph)


def _saved_module(source: Source) -> nn.Module:
    """TorchScript, or a module that was pickled whole."""
    file, key = find_checkpoint(source)
    saved = read_checkpoint(file, source.loading.trust_pickle)
    saved = select(saved, key, file) if key else saved
    if not isinstance(saved, nn.Module):
        raise no_architecture(file)
    return factory.unwrapped(saved)


def _refuse_nan(network: Network) -> None:
    unsaved = {id(tensor) for tensor in network.unsaved().values()}
    broken = [
        network.users_path(name)
        for name, weight in (*network.named_parameters(), *network.named_buffers())
        if id(weight) not in unsaved
        and weight.numel()
        and weight.is_floating_point()
        and weight.max().isnan()
    ]
    if broken:
        raise ModelError(
            f"The checkpoint has NaN in {some_of(broken, 5)}", "Use one from before the training diverged."
        )
