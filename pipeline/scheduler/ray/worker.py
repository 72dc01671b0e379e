"""The Ray actor. It holds CPUs or a GPU, and runs one stage at a time in a child that it can kill."""

from queue import SimpleQueue

import ray

from pipeline.core import hardware
from pipeline.core.errors import UnschedulableError
from pipeline.scheduler.execution import Execution
from pipeline.scheduler.ray.child import Request
from pipeline.scheduler.ray.supervisor import Supervisor
from pipeline.scheduler.usercode.beside import Answer, Question


class Worker:
    def __init__(self, threads: int, uses_gpu: bool) -> None:
        self._uses_gpu = uses_gpu
        self._supervisor = Supervisor(threads, self._ask_driver, uses_gpu=uses_gpu)
        self._questions: SimpleQueue[Question | None] = SimpleQueue()
        self._answers: SimpleQueue[Answer] = SimpleQueue()

    def introduce(self) -> tuple[str, hardware.Device | str | None]:
        """This node's id, and for a GPU actor its device, or why it has none."""
        node_id = ray.get_runtime_context().get_node_id()
        try:
            return node_id, hardware.probe_device() if self._uses_gpu else None
        except UnschedulableError as error:
            return node_id, error.cause

    def run(self, request: Request, timeout: float, memory_limit: int) -> Execution:
        try:
            return self._supervisor.run(request, timeout, memory_limit)
        finally:
            if request.may_ask:
                self._questions.put(None)

    def next_question(self, answer: Answer | None) -> Question | None:
        """Take the answer to the last one, and wait until the code wants another file, or its stage ends."""
        if answer:
            self._answers.put(answer)
        return self._questions.get()

    def ping(self) -> None:
        """Answered on another thread while a stage runs, unless the worker is frozen."""

    def _ask_driver(self, question: Question) -> Answer:
        self._questions.put(question)
        return self._answers.get()


WorkerActor = ray.remote(max_concurrency=3, max_restarts=0, enable_task_events=False)(Worker)
