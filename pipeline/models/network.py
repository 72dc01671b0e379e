"""Any module as a function from named tensors to named tensors: what is both traced and compared with."""

import difflib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.errors import ModelError
from pipeline.models.files import first_few
from pipeline.models.outputs import UNNAMED, named_outputs
from pipeline.models.user_errors import located
from pipeline.tensors.batches import Arrays

_Parameter = inspect.Parameter


class Network(nn.Module):
    """Takes its inputs in the signature's order, and returns a dict of outputs.

    `path` is where `model` sits in the checkpoint's module. `unsaved` has the tensors whose values did not
    come from the checkpoint, and that no output may depend on.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[str],
        outputs: Sequence[str | int] = (),
        *,
        path: str = "",
        sentence_embedding: nn.Module | None = None,
        default_output: str = UNNAMED,
        unsaved: Mapping[str, Tensor] | None = None,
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
        self.positional, self.keywords = _arguments(model, self.input_names)
        # Not eval(), which a module from torch.export refuses.
        self.training = False

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        widened = [tensor.float() if tensor.dtype is torch.float16 else tensor for tensor in tensors]
        inputs = dict(zip(self.input_names, widened, strict=True))
        result = self.model(
            *(inputs[name] for name in self.positional),
            **{parameter: inputs[name] for parameter, name in self.keywords.items()},
        )
        if self.sentence_embedding is not None:
            result = self.sentence_embedding(result, inputs)
        outputs = named_outputs(result, Tensor, self.wanted, self.default_output)
        # A graph cannot have one name for an input and an output.
        return {f"{name}_output" if name in inputs else name: value for name, value in outputs.items()}

    def run(self, inputs: Arrays) -> Arrays:
        try:
            with torch.no_grad():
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

    def users_path(self, path: str) -> str:
        """The name that the checkpoint's module has for one of this module's tensors or submodules."""
        first, _, rest = path.partition(".")
        return ".".join(filter(None, (self.path, rest))) if first == "model" else path


def find_submodule(module: nn.Module, path: str) -> nn.Module:
    walked = ""
    for name in path.split("."):
        children = dict(module.named_children())
        if name not in children:
            raise ModelError(
                f"The model has no submodule {walked}{name}, only {first_few(children, 12) or 'tensors'}",
                "Correct `submodule:`.",
            )
        module, walked = children[name], f"{walked}{name}."
    return module


def _arguments(model: nn.Module, inputs: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """The inputs to pass by position, and the input for each keyword: by name, and the rest in order."""
    parameters = _parameters(model)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes = {p.kind for p in parameters}
    bound = {name: name for name in inputs if name in named}
    rest = [name for name in inputs if name not in named]
    free = [p for p in named.values() if p.name not in bound and p.kind is not p.KEYWORD_ONLY]
    if bound and _Parameter.VAR_KEYWORD in takes:
        free = [p for p in free if p.default is p.empty]
    for name, parameter in zip(list(rest), free, strict=False):
        meant = difflib.get_close_matches(name, [other for other in named if other not in bound], 1, 0.8)
        if meant and meant[0] != parameter.name:
            raise ModelError(f"forward() has no parameter {name}", f"Did you mean {meant[0]} in `inputs`?")
        bound[parameter.name] = rest.pop(0)
    absent = [p.name for p in named.values() if p.default is p.empty and p.name not in bound]
    if absent or (rest and not takes & {_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD}):
        raise ModelError(
            f"`inputs` has {', '.join(inputs)}, but forward() takes {', '.join(named) or 'nothing'}",
            "List each parameter that has no default, and only parameters that it has.",
        )
    positional = []
    for parameter in named.values():
        if parameter.name not in bound or parameter.kind is parameter.KEYWORD_ONLY:
            break
        # Decorators in transformers look some arguments up by keyword only, so positions are a last resort.
        if parameter.kind is parameter.POSITIONAL_ONLY or rest or not positional:
            positional.append(bound.pop(parameter.name))
    if _Parameter.VAR_POSITIONAL in takes:
        return positional + rest, bound
    return positional, bound | {name: name for name in rest}


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    if isinstance(model, torch.jit.ScriptModule):
        arguments: Any = model.forward.schema.arguments[1:]
        return [
            _Parameter(
                argument.name.replace(".", "_"),
                _Parameter.POSITIONAL_OR_KEYWORD,
                default=None if argument.has_default_value() else _Parameter.empty,
            )
            for argument in arguments
        ]
    return list(inspect.signature(model.forward).parameters.values())
