"""The Ray actor. It holds CPUs or a GPU, and runs one stage at a time in a child that it can kill."""

import ray

from pipeline import hardware
from pipeline.cluster.child import Request
from pipeline.cluster.supervisor import Supervisor
from pipeline.errors import UnschedulableError
from pipeline.stages.execution import Outcome


class Worker:
    def __init__(self, threads: int, uses_gpu: bool) -> None:
        self._uses_gpu = uses_gpu
        self._supervisor = Supervisor(threads, uses_gpu=uses_gpu)

    def introduce(self) -> tuple[str, hardware.Device | str | None]:
        """This node's id, and for a GPU actor its device, or why it has none."""
        node_id = ray.get_runtime_context().get_node_id()
        try:
            return node_id, hardware.probe_device() if self._uses_gpu else None
        except UnschedulableError as error:
            return node_id, error.cause

    def run(self, request: Request, timeout: float, memory_limit: int) -> Outcome:
        return self._supervisor.run(request, timeout, memory_limit)

    def ping(self) -> None:
        """Answered on a second thread while a stage runs, unless the worker is frozen."""


WorkerActor = ray.remote(max_concurrency=2, max_restarts=0, enable_task_events=False)(Worker)
