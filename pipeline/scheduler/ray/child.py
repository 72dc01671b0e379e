"""The process in which stages run, one after another. It may crash, hang or be killed at any moment."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from pipeline.core.errors import FleetError
from pipeline.core.installed import installed_version
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.execution import Failure, execute
from pipeline.scheduler.inputs.code import codes_in
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.results import Result
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.usercode import facts, traces
from pipeline.scheduler.usercode.beside import Answer, Ask, Question
from pipeline.store import Buckets
from pipeline.store.artifact import digest_of

STACK_SIGNAL = signal.SIGUSR1
_PR_SET_PDEATHSIG = 1
_MANY_MODULES = 100
# Importing these takes seconds, and leaves nothing that a fork would break.
WORTH_PRELOADING = (
    *("boto3", "onnx_ir", "onnxscript", "sympy", "torch", "torchvision", "timm"),
    *("transformers.modeling_utils", "transformers.modeling_layers"),
)


@dataclass(frozen=True)
class Request:
    stage: Stage
    key: str
    versions: dict[str, str | None]  # the driver's, which went into the key
    output: str
    buckets: Buckets
    marker: str | None  # a file that the driver wrote in a local output
    on_cluster: bool = False  # whether the driver's disk may be another than the worker's

    @property
    def may_ask(self) -> bool:
        """Whether a user's code may want files that are beside it on the driver."""
        return self.on_cluster and any(codes_in(self.stage))


@dataclass(frozen=True)
class Reply:
    result: Result | Failure
    ran_users_code: bool
    variables_read: set[str]
    libraries: list[str]  # for the fork server to import before it makes the next child


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def versions_in_key(stage: Stage) -> dict[str, str | None]:
    packages = [name for code in codes_in(stage) for name in code.packages]
    return {**{name: installed_version(name) for name in packages}, **stage.library_versions()}


def _serve(request: Request, threads: int, ask: Ask) -> Result | Failure:
    # Either would be the node's fault and not the model's, so another node gets a try.
    if request.marker and not Path(request.marker).exists():
        return Failure("lost", f"it cannot see the output folder {request.output}. Use S3 or a shared folder")
    here = versions_in_key(request.stage)
    differences = [
        f"{name} {here.get(name) or 'missing'} where the driver has {version or 'none'}"
        for name, version in request.versions.items()
        if here.get(name) != version
    ]
    if differences:
        return Failure(
            "lost", f"it has {', '.join(differences)}. Use one image for the driver and all workers"
        )
    if digest_of(request.stage.key_parts()) != request.key:
        return Failure("lost", "it has another convert-fleet than the driver. Submit with --working-dir")
    cache = Cache(request.output, request.buckets)
    try:
        files = NodeCache.from_environment()
        return execute(request.stage, request.key, cache, files, threads, ask if request.on_cluster else None)
    except (FleetError, OSError, ValueError) as error:  # a stage's own errors do not get this far
        return Failure("lost", f"its cache folder (CONVERT_FLEET_NODE_CACHE, _GB) is unusable: {error}")


def main(connection_fd: str, threads: str) -> None:
    die_with_parent()
    connection = Connection(int(connection_fd))
    os.set_inheritable(connection.fileno(), False)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    facts.environment = psutil.Process().environ()
    libc, frozen_modules = ctypes.CDLL(None), 0

    def ask(question: Question) -> Answer:
        connection.send(question)
        return connection.recv()

    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        result = _serve(request, int(threads), ask)
        libc.fflush(None)  # what native code printed belongs to this stage's log
        gc.collect()  # modules and graphs are cyclic, so a stage's weights would outlive it
        if len(sys.modules) > frozen_modules + _MANY_MODULES:
            gc.freeze()  # libraries stay, so later collections need not look at them
            frozen_modules = len(sys.modules)
        if hasattr(libc, "malloc_trim"):  # glibc keeps freed memory otherwise
            libc.malloc_trim(0)
        libraries = [name for name in WORTH_PRELOADING if name in sys.modules]
        connection.send(Reply(result, traces.code_has_run, traces.variables_read, libraries))
