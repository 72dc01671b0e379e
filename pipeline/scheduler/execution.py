"""Running one stage to an outcome. Whatever the stage raises becomes data."""

import errno
import time
import traceback
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.core.errors import FleetError, StaleInputError, UnschedulableError, out_of_memory
from pipeline.scheduler.cache import Cache, result_path
from pipeline.scheduler.inputs.code import code_roots
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.results import Result, StageRecord
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.usercode.beside import Ask
from pipeline.scheduler.workspace import Workspace
from pipeline.store.base import ChangedError

_MAX_MESSAGE_CHARACTERS = 4000

FailureKind = Literal[
    "error",  # the model's own: trying again would give the same
    "unschedulable",
    "stale",  # an input has to be made again
    "changed",  # a user's file has to be listed again
    "lost",  # the worker's fault: another may succeed
]


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str
    digest: str = ""  # of the stale input


@dataclass
class Execution:
    result: Result | Failure
    node: str | None = None
    attempts: int = 1
    started_at: float | None = None
    wall_s: float = 0.0
    cpu_s: float = 0.0
    gpu_s: float = 0.0
    peak_rss_bytes: int | None = None
    log: str = ""


def execute(
    stage: Stage, key: str, cache: Cache, node_cache: NodeCache, threads: int, ask: Ask | None = None
) -> Result | Failure:
    """Blobs first and the record last, so that a record implies whole blobs whenever this is killed."""
    with closing(Workspace(cache, node_cache, threads, ask)) as workspace:
        try:
            record = run_stage(stage, workspace)
            result = record.result_as(stage.info_type)  # just as it will come from the cache
            if stage.cacheable:
                cache.write_record(result_path(key), record)
        except (Exception, SystemExit) as error:
            if error.__cause__ or not isinstance(error, FleetError):
                traceback.print_exc()
            failure = failure_of(error)
            return replace(failure, message=workspace.in_users_terms(failure.message))
    return result


def run_stage(stage: Stage, workspace: Workspace) -> StageRecord:
    started = time.monotonic()
    info = stage.run(workspace)
    seen = workspace.watch.seen(code_roots(stage))
    return StageRecord.of(Result(workspace.commit(), info, seen or None), time.monotonic() - started)


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, StaleInputError):
        return Failure("stale", str(error), error.digest)
    if isinstance(error, ChangedError):
        return Failure("changed", str(error))
    if isinstance(error, UnschedulableError):
        return Failure("unschedulable", str(error))
    if isinstance(error, FleetError):
        return Failure("error", str(error)[:_MAX_MESSAGE_CHARACTERS])
    if isinstance(error, MemoryError):
        return failure_of(out_of_memory(error))
    if isinstance(error, SystemExit):
        return Failure("error", f"The code called exit({error.code!r}). Raise an exception instead.")
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        remedy = "Free some space, or point CONVERT_FLEET_NODE_CACHE at a larger disk."
        return Failure("error", f"The worker's disk is full. {remedy}")
    return Failure("error", f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_CHARACTERS])
