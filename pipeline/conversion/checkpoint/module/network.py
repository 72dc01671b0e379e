"""Any module as a function from named tensors to named tensors: what is both traced and compared with."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

import torch
from torch import Tensor, nn

from pipeline.conversion.checkpoint.detection.torchvision.calling import with_any_detectors
from pipeline.conversion.checkpoint.module.arguments import Call, call_by_name
from pipeline.conversion.checkpoint.module.end_tokens import end_token_read_by
from pipeline.conversion.checkpoint.module.outputs import UNNAMED, named_outputs
from pipeline.conversion.checkpoint.module.user_errors import located
from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError
from pipeline.core.made_up import made_up_inputs, with_end_tokens
from pipeline.core.signature import Signature
from pipeline.core.wording import some_of


class Network(nn.Module):
    """Takes its inputs in the signature's order, and returns a dict of outputs.

    `path` is where `model` sits in the checkpoint's module. `unsaved` has the tensors whose values did not
    come from the checkpoint, and that no output may depend on. `folded` has the ids of those that
    `eval()` computed with, as when it merges an adapter into a layer.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[str],
        outputs: Sequence[str | int] = (),
        *,
        path: str = "",
        call: Call | None = None,
        sentence_embedding: nn.Module | None = None,
        default_output: str = UNNAMED,
        unsaved: Mapping[str, Tensor] | None = None,
        folded: Set[int] = frozenset(),
        is_tower: bool = False,
        elsewhere: Set[int] = frozenset(),
    ) -> None:
        super().__init__()
        self.model = model
        self.sentence_embedding = sentence_embedding
        self.path = path
        self.input_names = tuple(inputs)
        self.wanted = tuple(outputs)
        self.default_output = default_output
        # In a closure, where the exporter does not take them for constants of this module.
        self.unsaved = lambda: unsaved or {}
        self.folded = frozenset(folded)
        self.is_tower = is_tower  # `call` runs one part of the model, and other graphs have the rest
        self.elsewhere = frozenset(elsewhere)  # the ids of weights that other graphs answer for
        self.call = call or with_any_detectors(model, call_by_name(model, self.input_names))
        # Not eval(), which a module from torch.export refuses.
        self.training = False

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        widened = [tensor.float() if tensor.dtype is torch.float16 else tensor for tensor in tensors]
        inputs = dict(zip(self.input_names, widened, strict=True))
        result = self.call(self.model, inputs)
        if self.sentence_embedding is not None:
            result = self.sentence_embedding(result, inputs)
        outputs = named_outputs(result, Tensor, self.wanted, self.default_output)
        # A graph cannot have one name for an input and an output.
        return {f"{name}_output" if name in inputs else name: value for name, value in outputs.items()}

    def run(self, inputs: Arrays) -> Arrays:
        try:
            with torch.no_grad(), without_fast_path(), _lengths_in_any_order():
                outputs = self(*(torch.tensor(inputs[name]) for name in self.input_names))
        except ModelError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in inputs.items())
            raise ModelError(
                f"The model fails in PyTorch on {shapes}: {located(error)}",
                "Check `inputs`, `dims` and the data against what its forward() takes.",
            ) from error
        return {name: tensor.detach().numpy().copy() for name, tensor in outputs.items()}

    def made_up_inputs(self, signature: Signature, sizes: Mapping[str, int]) -> Arrays:
        inputs = made_up_inputs(signature, sizes)
        end_token = end_token_read_by(type(self.model), getattr(self.model, "config", None))
        return (
            inputs if end_token is None or "input_ids" not in inputs else with_end_tokens(inputs, end_token)
        )

    def users_path(self, path: str) -> str:
        """The name that the checkpoint's module has for one of this module's tensors or submodules."""
        first, _, rest = path.partition(".")
        return ".".join(filter(None, (self.path, rest))) if first == "model" else path


@contextmanager
def without_fast_path() -> Iterator[None]:
    """nn.Transformer's fused path has no ONNX form, and zeroes the positions that are padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _lengths_in_any_order() -> AbstractContextManager[object]:
    """Samples are batched in no order. `enforce_sorted` changes no row's result, and a graph needs none."""
    return mock.patch.object(nn.utils.rnn.pack_padded_sequence, "__defaults__", (False, False))


def find_submodule(module: nn.Module, path: str) -> nn.Module:
    walked = ""
    for name in path.split("."):
        children = dict(module.named_children())
        if name not in children:
            raise ModelError(
                f"The model has no submodule {walked}{name}, only {some_of(list(children), 12) or 'tensors'}",
                "Correct `submodule:`.",
            )
        module, walked = children[name], f"{walked}{name}."
    return module
