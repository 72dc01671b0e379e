"""Why an export failed, at whose line, and what can be done about it."""

import inspect
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.user_errors import Line, lines_of, model_lines, root_cause, summary
from pipeline.core.errors import FleetError, ModelError

AROUND = (
    "Convert the parts around it with `submodule:`, or name as `architecture` a wrapper that does without it."
)
_ON_DATA = ("GuardOnDataDependentSymNode", "DataDependentOutputException")


class Site(NamedTuple):
    lines: list[Line]  # the outermost call first
    module: str = ""

    @property
    def is_users(self) -> bool:
        return bool(self.lines) and self.lines[-1].is_users

    def __str__(self) -> str:
        """A clause to follow the cause."""
        text = f", in module '{self.module}'" if self.module else ""
        text += f", at {self.lines[-1]}" if self.lines else ""
        callers = [line for line in self.lines if line.is_users]
        return text + (f", called from {callers[-1]}" if callers and not self.is_users else "")


def explain(error: Exception, network: Network) -> FleetError:
    cause = root_cause(error)
    if isinstance(cause, FleetError):
        return type(cause)(cause.cause, cause.remedy)
    raised = Site(lines_of(cause), _running_module(cause, network))
    site = _site_of_node(error, network) or raised
    if type(cause).__name__ in _ON_DATA:
        own = "A graph cannot follow a Python branch on a tensor's value: use torch.where or torch.cond."
        return ModelError(
            f"The model's control flow depends on its data{site}",
            own if site.is_users else f"A graph cannot follow that. {AROUND}",
        )
    if type(cause).__name__ == "DispatchError":
        named = re.search(r"op='([\w.]+)'", str(cause))
        operator = named[1] if named else str(cause).partition(". ")[0]
        return ModelError(
            f"The model uses an operator that has no ONNX form: {operator}{site}",
            "Express it with other operators, or leave out what needs it with `outputs:`."
            if site.is_users
            else f"If only some outputs need it, leave those out with `outputs:`. {AROUND}",
        )
    traceback.print_exception(cause)
    return ModelError(
        f"PyTorch's exporter fails on the model: {summary(cause).rstrip('.')}{site}",
        f"If forward() takes these `inputs`, try one size for each of the `dims`. {AROUND} "
        "The stage's log has the whole traceback.",
    )


def running_lines() -> list[Line]:
    """The model's lines that are running now. Whatever called the model is none of them."""
    stack: list[tuple[str, int]] = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is Network.forward.__code__:
            return model_lines(reversed(stack))
        stack.append((frame.f_code.co_filename, line))
    return []


def _frames(error: BaseException) -> list[FrameType]:
    """The innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def _running_module(error: BaseException, network: Network) -> str:
    paths = {id(module): path for path, module in network.named_modules()}
    running = (paths.get(id(frame.f_locals.get("self"))) for frame in _frames(error))
    return network.users_path(next(filter(None, running), ""))


def _site_of_node(error: BaseException, network: Network) -> Site | None:
    """After the trace, no code of the model is running. The node that is being worked on knows its line."""
    if any(lines_of(each) and _running_module(each, network) for each in _chain(error)):
        return None
    frames = [frame for each in reversed(list(_chain(error))) for frame in _frames(each)]
    for node in (value for frame in frames for value in frame.f_locals.values()):
        if isinstance(node, torch.fx.Node) and (stack := node.meta.get("stack_trace")):
            calls = re.findall(r'File "([^"]+)", line (\d+)', stack)
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
            return Site(model_lines((file, int(line)) for file, line in calls), network.users_path(paths[-1]))
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
