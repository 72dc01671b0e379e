"""Where a graph's files lie in a release. Stages and runners know them by a one-graph release's names."""

from pipeline.core.tasks import ENCODER, ONLY_GRAPH, EncodeAndGenerate, folder_of

_STEM, _ASSETS = f"{ONLY_GRAPH}.", "assets/"


def is_named_at_top(graph: str) -> bool:
    """An encoder-decoder's graphs lie side by side, where optimum has them, and share one `assets/`."""
    return graph in EncodeAndGenerate.graphs


def data_file_of(graph: str) -> str:
    """Of a graph with its weights in a second file. The graph holds this name, so it is never changed."""
    return f"{graph if is_named_at_top(graph) else ONLY_GRAPH}.onnx.data"


def release_path(graph: str, path: str) -> str:
    """`model.onnx` is `text/model.onnx` for a tower, and `encoder_model.onnx` for an encoder."""
    if is_named_at_top(graph):
        if path == data_file_of(graph) or path.startswith(_ASSETS):
            return path
        if path.startswith(_STEM):
            return f"{graph}.{path.removeprefix(_STEM)}"
    return folder_of(graph) + path


def own_path(graph: str, path: str) -> str | None:
    """The reverse of `release_path`. None for a file of another graph."""
    if is_named_at_top(graph):
        if path == data_file_of(graph) or (graph == ENCODER and path.startswith(_ASSETS)):
            return path
        if path.startswith(f"{graph}."):
            return _STEM + path.removeprefix(f"{graph}.")
    return path.removeprefix(folder_of(graph)) if path.startswith(folder_of(graph)) else None
