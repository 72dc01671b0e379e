"""On the fleet benchmark's PYTHONPATH: every process notes the CPU time of export, inference and the builder.

It appends lines of a stage's name and seconds to the file that STOPWATCH_LOG names.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import wrapt

_ESSENTIAL = (
    ("pipeline.conversion.graph.export.tracing", "_export"),
    ("pipeline.conversion.checkpoint.module.network", "Network.run"),
    ("onnxruntime", "InferenceSession.__init__"),
    ("onnxruntime", "InferenceSession.run"),
    ("pipeline.conversion.engine.tensorrt.build", "_build_plan"),
)
_stages: list[str] = []


def _noting_stage(call: Callable, _: Any, arguments: tuple, options: dict) -> Any:
    _stages[:] = [arguments[0].name]
    return call(*arguments, **options)


def _timed(call: Callable, _: Any, arguments: tuple, options: dict) -> Any:
    start = time.process_time()
    try:
        return call(*arguments, **options)
    finally:
        with Path(os.environ["STOPWATCH_LOG"]).open("a") as log:
            print(*_stages, time.process_time() - start, file=log)


def _wrap(module: str, name: str, wrapper: Callable) -> None:
    wrapt.register_post_import_hook(partial(wrapt.wrap_function_wrapper, name=name, wrapper=wrapper), module)


_wrap("pipeline.scheduler.execution", "execute", _noting_stage)
for _place in _ESSENTIAL:
    _wrap(*_place, _timed)
