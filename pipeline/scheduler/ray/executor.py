"""The resolver's `Executor`, on Ray. A private Ray starts only when a stage has to run on it."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.errors import FleetError
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.execution import Execution, Failure, execute, failure_of
from pipeline.scheduler.jobs import Job, Pin
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.ray.child import Request, versions_in_key
from pipeline.scheduler.ray.connection import Connection, require_visible
from pipeline.scheduler.ray.nodes import Need
from pipeline.scheduler.ray.private_ray import has_locally, local_gpu, usable_cpus
from pipeline.scheduler.stage import Stage
from pipeline.store import is_local

if TYPE_CHECKING:
    from pipeline.scheduler.ray.pool import Pool


class RayExecutor:
    def __init__(self, cache: Cache, address: str | None, marker: str) -> None:
        self._cache = cache
        self._output = cache.store.uri()
        self._marker = cache.store.uri(marker) if is_local(self._output) else None
        self._connection = Connection(address)
        self._connecting: asyncio.Task[Pool] | None = None
        self._pool: Pool | None = None
        self._own_cpus = usable_cpus()

    @property
    def is_cluster(self) -> bool:
        return not self._connection.is_private

    @property
    def gpu_seconds_held(self) -> float:
        return self._pool.gpu_seconds_held if self._pool else 0.0

    @property
    def processors(self) -> int:
        """The CPUs and GPUs that there are now."""
        if self._pool is None or self._connection.is_private:
            return self._own_cpus
        return int(sum(node.cpus + node.gpus for node in self._pool.nodes))

    async def start(self) -> None:
        """Join the cluster, if there is one to join."""
        if self._connection.is_private:
            return
        nodes = (await self._connected()).nodes
        if self._marker:
            await asyncio.to_thread(require_visible, self._marker, self._output, nodes)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._connection.close()

    async def has(self, pin: Pin) -> bool:
        if self._connection.is_private:
            return has_locally(pin)
        pool = await self._connected()
        return any(Need(0, 0, pin).allows(node) for node in pool.nodes)

    async def execute(self, job: Job, on_start: Callable[[], None]) -> Execution:
        stage, is_private = job.stage, self._connection.is_private
        if own := stage.for_the_driver(workers_share_its_machine=is_private):
            return await asyncio.to_thread(self._run_here, own, job.key)
        if job.pin and is_private and not has_locally(job.pin):
            seen = f"this machine, with {local_gpu() or 'no GPU'}"
            remedy = "Run on a cluster that has one, with --address or `ray job submit`."
            message = f"No node with {job.pin} is there. Hardware seen: {seen}. {remedy}"
            return Execution(Failure("unschedulable", message), attempts=0)
        try:
            pool = await self._connected()
        except FleetError as error:
            return Execution(failure_of(error), attempts=0)
        from pipeline.scheduler.ray.dispatch import dispatch

        versions, buckets = versions_in_key(stage), self._cache.buckets
        request = Request(stage, job.key, versions, self._output, buckets, self._marker, not is_private)
        return await dispatch(pool, job, request, on_start)

    def _run_here(self, stage: Stage, key: str) -> Execution:
        started_at, cpu_before = time.time(), time.thread_time()
        with tempfile.TemporaryDirectory() as scratch:
            result = execute(stage, key, self._cache, NodeCache(Path(scratch), 0), threads=1)
        wall_s, cpu_s = time.time() - started_at, time.thread_time() - cpu_before
        return Execution(result, "driver", started_at=started_at, wall_s=wall_s, cpu_s=cpu_s)

    async def _connected(self) -> "Pool":
        async def connect() -> "Pool":
            nodes = await asyncio.to_thread(self._connection.open)
            from pipeline.scheduler.ray.pool import Pool

            self._pool = Pool(nodes, can_grow=not self._connection.is_private)
            return self._pool

        self._connecting = self._connecting or asyncio.create_task(connect())
        return await asyncio.shield(self._connecting)
