"""torch.export archives, which carry their own graph, inputs and dims."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.export.passes import move_to_device_pass

from pipeline.conversion.checkpoint.description import BATCH, DEFAULT_BATCH, Description
from pipeline.conversion.checkpoint.formats.program_vetting import refuse_code
from pipeline.conversion.checkpoint.locating import find_checkpoint
from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.checkpoint.module.arguments import Call
from pipeline.conversion.checkpoint.module.outputs import leaves
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, TensorSpec
from pipeline.core.wording import first_line

_FLAGS_OF_TRAINING = ("train", "training")


def read(file: Path, trusted: bool) -> Any:
    if not trusted:
        refuse_code(file)
    try:
        with file.open("rb") as stream:  # by name, it would have to end in .pt2
            return move_to_device_pass(torch.export.load(stream), "cpu")
    except Exception as error:
        raise ModelError(
            f"PyTorch {torch.__version__} cannot load {file}: {first_line(str(error))}",
            "Export it again with this version, on the CPU and returning only tensors, dicts and tuples.",
        ) from error


def describe(source: Source) -> Description:
    """An archive keeps no names for its dims: a first axis is `batch`, another `<input>_<axis>`."""
    program = read(find_checkpoint(source)[0], source.loading.trust_pickle)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    names: dict[Any, str] = {}
    inputs = []
    for argument in _arguments(program):
        if isinstance(argument, ConstantArgument):
            continue
        if not isinstance(tensor := values[argument.name], torch.Tensor):
            raise ModelError(
                f"The archive's input {argument.name} is not a tensor", "Export it as a 0-d one."
            )
        shape: list[int | str] = []
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, int):
                shape.append(size)
            else:
                is_batch = axis == 0 and BATCH not in names.values()
                name = BATCH if is_batch else f"{argument.name}_{axis}"
                shape.append(names.setdefault(private_api.formula_of(size), name))
        inputs.append(TensorSpec(argument.name, str(tensor.dtype).removeprefix("torch."), tuple(shape)))
    dims, limits = {}, {}
    for symbol, name in names.items():
        bounds = program.range_constraints[symbol]
        # PyTorch writes a lower bound of 2 for a dim that has none.
        low = int(bounds.lower) if bounds.lower > 2 else 1
        if bounds.upper.is_Integer:
            limits[name] = high = int(bounds.upper)
            usual = DEFAULT_BATCH.opt if name == BATCH else high // 2
            dims[name] = DimRange(low, max(low, min(usual, high)), high)
    return Description(tuple(inputs), dims, limits)


def load(source: Source) -> tuple[torch.nn.Module, Call]:
    """The module, and how to call it with named inputs: it wants them nested as they were exported."""
    file, _ = find_checkpoint(source)
    if source.loading.submodule:
        raise ModelError(
            f"{file} is one flat graph, with no submodule to take", "Export that part by itself."
        )
    program = read(file, source.loading.trust_pickle)
    _refuse_training_mode(program, file)
    arguments, nesting = _arguments(program), program.call_spec.in_spec
    dotted = _dotted_names(program)

    def call(module: Any, inputs: Mapping[str, Any]) -> Any:
        names = {own: name if name in inputs else own for own, name in dotted.items()}
        if inputs.keys() != set(names.values()):
            raise ModelError(
                f"`inputs` has {', '.join(inputs)}, but {file} takes {', '.join(dotted)}",
                "Correct or remove it.",
            )
        flat = [a.value if isinstance(a, ConstantArgument) else inputs[names[a.name]] for a in arguments]
        args, kwargs = nesting.unflatten(flat)
        return module(*args, **kwargs)

    return program.module(), call


def _arguments(program: Any) -> list[Any]:
    return [spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]


def _dotted_names(program: Any) -> dict[str, str]:
    """The other name that `inputs` may give each tensor: `features.user` for `features_user`."""
    own = [
        None if isinstance(argument, ConstantArgument) else argument.name for argument in _arguments(program)
    ]
    args, kwargs = program.call_spec.in_spec.unflatten(own)
    parameters = program.module_call_graph[0].signature.forward_arg_names or ()
    nested = {**dict(zip(parameters, args, strict=False)), **kwargs}
    paths = {
        name: path for key, value in nested.items() for path, name in leaves(value, str, key) if path != key
    }
    return {name: paths.get(name, name) for name in own if name}


def _refuse_training_mode(program: Any, file: Path) -> None:
    for node in program.graph.nodes:
        given = dict(zip(private_api.parameter_names(node.target), node.args, strict=False)) | node.kwargs
        drops_nothing = given.get("p", given.get("dropout")) == 0
        if any(given.get(flag) is True for flag in _FLAGS_OF_TRAINING) and not drops_nothing:
            raise ModelError(
                f"{file} was exported in training mode ({node.name})",
                "Call eval() on the model before torch.export.export.",
            )
