"""Getting one job done by some worker: deadlines, heartbeats and retries, all kept in the driver."""

import asyncio
import os
import time
from collections.abc import Callable
from dataclasses import replace

import ray

from pipeline.core.errors import UnschedulableError
from pipeline.scheduler.execution import Execution, Failure
from pipeline.scheduler.jobs import Job
from pipeline.scheduler.ray.child import Request
from pipeline.scheduler.ray.nodes import Need, memory_limit
from pipeline.scheduler.ray.pool import Member, Pool
from pipeline.scheduler.usercode.beside import answer

MAX_ATTEMPTS = 3
_HEARTBEAT_S = 2.0


async def dispatch(pool: Pool, job: Job, request: Request, on_start: Callable[[], None]) -> Execution:
    """Only the loss of a worker is retried, and then on another node if there is one."""
    patience = float(os.environ.get("CONVERT_FLEET_FROZEN_AFTER_S", 45))
    need: Need | None = None
    losses = []
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            need = need or await pool.need_for(job)
            member = await pool.lease(need, job.priority)
        except UnschedulableError as error:
            return Execution(Failure("unschedulable", str(error)), attempts=attempt - 1)
        on_start()
        outcome = await _attempt(member, job, request, patience)
        outcome.node, outcome.attempts = str(member.node), attempt
        if not (isinstance(outcome.result, Failure) and outcome.result.kind == "lost"):
            pool.release(member)
            return outcome
        pool.discard(member)
        losses.append(f"on {member.node} {outcome.result.message}")
        elsewhere = replace(need, avoid=need.avoid | {member.node.id}) if member.node else need
        need = elsewhere if pool.candidates(elsewhere) else replace(need, avoid=frozenset())
    message = f"No worker could run it in {MAX_ATTEMPTS} attempts: {'; '.join(dict.fromkeys(losses))}."
    return replace(outcome, result=Failure("error", message))


async def _attempt(member: Member, job: Job, request: Request, patience: float) -> Execution:
    assert member.node is not None
    started_at, started = time.time(), time.monotonic()
    running = asyncio.ensure_future(_run(member, request, job.timeout, memory_limit(job, member.node)))
    try:
        while not (await asyncio.wait([running], timeout=_HEARTBEAT_S))[0]:
            await asyncio.wait_for(asyncio.ensure_future(member.actor.ping.remote()), patience)
            if time.monotonic() - started > job.timeout + patience:  # the worker should have ended it
                raise TimeoutError
        return running.result()
    except TimeoutError:
        cause = f"the worker did not answer for {patience:g} s"
    except ray.exceptions.RayTaskError as error:
        cause = f"the worker raised {error.cause!r}"
    except ray.exceptions.OutOfMemoryError:
        cause = "Ray ended the worker because the node ran out of memory"
    except ray.exceptions.RayError:
        cause = "the worker or its node died"
    finally:
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        running.cancel()
    return Execution(Failure("lost", cause), started_at=started_at, wall_s=time.monotonic() - started)


async def _run(member: Member, request: Request, timeout: float, memory: int) -> Execution:
    outcome, given = member.actor.run.remote(request, timeout, memory), None
    while request.may_ask and (question := await member.actor.next_question.remote(given)):
        given = await asyncio.to_thread(answer, question)
    return await outcome
