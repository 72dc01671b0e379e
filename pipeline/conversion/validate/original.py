"""A model's source as a function of arrays: eager PyTorch in fp32, or an ONNX source as it was written."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.conversion.checkpoint.source import Source
from pipeline.core.batches import Run
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.scheduler.workspace import Workspace


@contextmanager
def as_a_function(
    source: Source, signature: Signature, outputs: tuple[str | int, ...], workspace: Workspace
) -> Iterator[Run]:
    from pipeline.conversion.checkpoint.kinds import Kind, kind_of

    if kind_of(source) is Kind.ONNX:
        from pipeline.conversion.checkpoint.formats import onnx_file, onnx_opset
        from pipeline.runtime.runners.emulation import session_as_written

        model = onnx_file.load(source, signature, outputs)
        try:
            session = session_as_written(model, workspace.scratch, workspace.threads)
        except ModelError:  # onnx writes an opset before ONNX Runtime reads it
            model = onnx_file.load(source, signature, outputs)
            onnx_opset.lower_opset(model)
            session = session_as_written(model, workspace.scratch, workspace.threads)
        yield session
    else:
        from pipeline.conversion.checkpoint.loading import load_network, torch_threads

        with torch_threads(workspace.threads):
            yield load_network(source, signature, outputs).run
