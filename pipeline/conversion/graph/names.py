"""Which PyTorch module a node came from, and names that say so."""

import ast
import re
from collections import Counter

import onnx_ir as ir

MODULE_KEY = "module_path"
# Ends the name of a tensor that holds the values of another in a different layout.
LAYOUT_MARK = "::"

_DYNAMO_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_LOCAL_PATH = re.compile(r"(?<![\w:/.])(/[\w.~-]+){2,}|\b[A-Za-z]:\\")


def module_path(node: ir.Node) -> str:
    """Such as `layer1.0.conv1`. Empty for the root module, and where the graph does not say."""
    if MODULE_KEY in node.metadata_props:
        return node.metadata_props[MODULE_KEY]
    if _DYNAMO_SCOPES_KEY in node.metadata_props:
        return _from_dynamo_scopes(node.metadata_props[_DYNAMO_SCOPES_KEY])
    return _from_torchscript_name(node.name or "")


def layer_name(node: ir.Node) -> str:
    """What to call the node in a message or a report: its module path, or failing that its own name."""
    return module_path(node) or node.name or node.op_type


def original_name(value: ir.Value) -> str:
    """The name that this tensor's values had in the graph that was calibrated."""
    return (value.name or "").partition(LAYOUT_MARK)[0]


class FreshNames:
    """Names that are not taken, for tensors that have to be told apart before `tidy` has run."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = set(ir.convenience.create_value_mapping(model.graph))
        self._taken.update(node.name or "" for node in model.graph.all_nodes())

    def __call__(self, name: str) -> str:
        candidate, number = name, 1
        while candidate in self._taken:
            number += 1
            candidate = f"{name}_{number}"
        self._taken.add(candidate)
        return candidate

    def like(self, value: ir.Value, step: str) -> str:
        """A name under which a new tensor is known to have the range of the one that it comes from."""
        return self(f"{original_name(value)}{LAYOUT_MARK}{step}")


def module_paths(model: ir.Model) -> dict[str, str]:
    return {node.name: module_path(node) for node in model.graph.all_nodes() if node.name}


def has_exporter_scopes(model: ir.Model) -> bool:
    """Whether PyTorch's dynamo exporter wrote the graph."""
    return any(_DYNAMO_SCOPES_KEY in node.metadata_props for node in model.graph)


def exporter_operation(node: ir.Node) -> str:
    """The call that the dynamo exporter made the node for, such as `conv2d_3`. Empty if it did not."""
    return _from_dynamo_scopes(node.metadata_props.get(_DYNAMO_SCOPES_KEY, "[]"), -1)


def record_modules(model: ir.Model) -> None:
    """Keep each node's module path, and drop the exporter's other notes, which name local files."""
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph:
            path = module_path(node)
            known = path or {MODULE_KEY, _DYNAMO_SCOPES_KEY} & node.metadata_props.keys()
            _clear_notes(node)
            if known:
                node.metadata_props[MODULE_KEY] = path
            values.extend(node.outputs)
        for value in values:
            _clear_notes(value)
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value.raw.ClearField("doc_string")
        _clear_notes(graph)
        graph.name = "graph" if _LOCAL_PATH.search(graph.name or "") else graph.name
    model.doc_string = None
    for key, text in list(model.metadata_props.items()):
        if _LOCAL_PATH.search(text):
            del model.metadata_props[key]


def name_nodes(model: ir.Model) -> None:
    """Name each node `<module path>/<operator>`, which TensorRT passes on to the engine's layers.

    A node of a graph that did not come from PyTorch keeps the name that its author knows it by.
    """
    nodes = list(model.graph.all_nodes())
    if any(MODULE_KEY in node.metadata_props for node in nodes):
        for node in reversed(nodes):
            # A node that a rewrite made without saying where it belongs goes with the node that it feeds.
            if MODULE_KEY not in node.metadata_props:
                neighbour = next(iter(node.successors() or node.predecessors()), node)
                node.metadata_props[MODULE_KEY] = module_path(neighbour)
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for node in nodes:
        if MODULE_KEY in node.metadata_props:
            stem = f"{module_path(node)}/{node.op_type}".removeprefix("/")
        else:
            stem = node.name or node.op_type
        name = stem
        while name in taken:
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem]}"
        taken.add(name)
        node.name = name


def _clear_notes(item: ir.Graph | ir.Node | ir.Value) -> None:
    item.doc_string = None
    item.metadata_props.clear()


def _from_dynamo_scopes(text: str, index: int = -2) -> str:
    """The scopes are each enclosing module's full path, and then the operation's own name."""
    try:
        return str(ast.literal_eval(text)[index])
    except (ValueError, SyntaxError, TypeError, LookupError):
        return ""


def _from_torchscript_name(name: str) -> str:
    """`/layer1/layer1.0/relu_1/Relu`: a container's child repeats the container's name."""
    if not name.startswith("/"):
        return ""
    scopes: list[str] = []
    for scope in name.split("/")[1:-1]:
        if scopes and scope.startswith(f"{scopes[-1]}."):
            scopes.pop()
        scopes.append(scope)
    return ".".join(scopes)
