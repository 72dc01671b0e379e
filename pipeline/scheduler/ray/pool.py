"""Warm workers: started when a stage waits for one, reused, and let go when idle. Ray places them."""

import asyncio
import bisect
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from pipeline.core.errors import UnschedulableError
from pipeline.core.hardware import Device, Selector, device_matches, labels_match
from pipeline.scheduler.jobs import Job
from pipeline.scheduler.ray.connection import live_nodes
from pipeline.scheduler.ray.nodes import NODE_ID_LABEL, Need, Node, hardware_seen, need_of, stated_need
from pipeline.scheduler.ray.patience import Patience
from pipeline.scheduler.ray.worker import WorkerActor

_TICK_S = 0.5
_LEAST_DEMAND = 16  # unplaced workers of one need, which are what an autoscaler sees
_CPU_IDLE_S = 60.0
_GPU_IDLE_S = 5.0
_IN_THE_WAY_S = 1.0  # how long an idle worker may hold what a waiting stage could use


@dataclass(eq=False)
class Member:
    actor: Any
    need: Need
    selector: Selector
    node: Node | None = None  # None until it is placed and admitted
    device: Device | str | None = None
    placed_at: float = 0.0
    idle_since: float | None = None

    def suits(self, need: Need) -> bool:
        if self.node is None or self.need.uses_gpu != need.uses_gpu or _mismatch(self.device, need):
            return False
        return self.need.cpus >= need.cpus and self.need.memory >= need.memory and need.allows(self.node)


def _mismatch(probed: Device | str | None, need: Need) -> str | None:
    """Why a GPU is not what its node's labels promised."""
    if probed is None or need.pin is None or not need.pin.uses_gpu:
        return None
    if isinstance(probed, str):
        return probed
    return f"its GPU is {probed}" if need.pin.gpu and not device_matches(probed, need.pin.gpu) else None


class _Waiter(NamedTuple):
    priority: int
    need: Need
    granted: "asyncio.Future[Member]"


class Pool:
    def __init__(self, nodes: list[Node], *, can_grow: bool) -> None:
        self.nodes = nodes
        self._can_grow = can_grow
        self._members: list[Member] = []
        self._waiters: list[_Waiter] = []
        self._patience = Patience(can_grow=can_grow)
        self._probed: dict[str, Device | str] = {}  # by node id
        self._gpu_seconds = 0.0
        self._tasks = {asyncio.create_task(self._keep_house())}

    @property
    def gpu_seconds_held(self) -> float:
        now = time.monotonic()
        return self._gpu_seconds + sum(now - m.placed_at for m in self._members if m.node and m.need.uses_gpu)

    def candidates(self, need: Need) -> list[Node]:
        return [node for node in self.nodes if need.allows(node) and not self._refusal(node, need)]

    async def refresh_nodes(self) -> None:
        self.nodes = await asyncio.to_thread(live_nodes)

    async def need_for(self, job: Job) -> Need:
        """An estimate is cut to fit the nodes, so a cluster that has none yet is first asked for any."""
        stated = stated_need(job)
        if not stated.uses_gpu and not self.candidates(stated):
            self.release(await self.lease(stated, job.priority))
        return need_of(job, self.nodes)

    async def lease(self, need: Need, priority: int) -> Member:
        waiter = _Waiter(priority, need, asyncio.get_running_loop().create_future())
        bisect.insort(self._waiters, waiter, key=lambda each: each.priority)
        self._balance()
        return await waiter.granted

    def release(self, member: Member) -> None:
        member.idle_since = time.monotonic()
        self._balance()

    def discard(self, member: Member) -> None:
        if member in self._members:
            self._members.remove(member)
            if member.node and member.need.uses_gpu:
                self._gpu_seconds += time.monotonic() - member.placed_at
            ray.kill(member.actor)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for member in list(self._members):
            self.discard(member)

    def _refusal(self, node: Node, need: Need) -> str | None:
        return _mismatch(self._probed.get(node.id), need)

    def _balance(self) -> None:
        idle = [member for member in self._members if member.idle_since is not None]
        idle.sort(key=lambda member: (member.need.memory, member.need.cpus))
        for waiter in self._waiters:
            if not idle:
                break
            member = next((member for member in idle if member.suits(waiter.need)), None)
            if member and not waiter.granted.done():
                idle.remove(member)
                member.idle_since = None
                waiter.granted.set_result(member)
                self._patience.renew(waiter.need)
        self._waiters = [waiter for waiter in self._waiters if not waiter.granted.done()]
        for need, count in Counter(waiter.need for waiter in self._waiters).items():
            if problem := self._hopeless(need):
                self._refuse(need, problem)
                continue
            for _ in range(min(count, self._room_for(need)) - len(self._unplaced(need))):
                self._start(need)

    def _unplaced(self, need: Need) -> list[Member]:
        return [member for member in self._members if member.node is None and member.need == need]

    def _room_for(self, need: Need) -> int:
        slots = sum(node.gpus if need.uses_gpu else node.cpus // need.cpus for node in self.candidates(need))
        if self._can_grow:
            return max(_LEAST_DEMAND, int(slots))  # a node takes minutes to start, so let the cluster double
        return int(slots) - sum(member.suits(need) for member in self._members)

    def _hopeless(self, need: Need) -> str | None:
        candidates = self.candidates(need)
        if any(m.node in candidates and m.need.uses_gpu == need.uses_gpu for m in self._members):
            self._patience.renew(need)  # it only has to queue behind this run's own work
            return None
        cause = self._patience.reason_to_give_up(need, has_nodes=bool(candidates))
        if cause is None:
            return None
        refused = [
            f"node {node} was refused: {why}" for node in self.nodes if (why := self._refusal(node, need))
        ]
        return f"{cause}. Hardware seen: {'; '.join([hardware_seen(self.nodes), *refused])}"

    def _refuse(self, need: Need, problem: str) -> None:
        if need.pin:
            remedy = "Add such a node, correct the target's gpu or labels, or raise its wait."
        else:
            remedy = "Add a larger node, or lower the model's resources."
        for waiter in self._waiters:
            if waiter.need == need:
                waiter.granted.set_exception(UnschedulableError(problem, remedy))
        self._waiters = [waiter for waiter in self._waiters if waiter.need != need]

    def _selector(self, need: Need) -> Selector:
        """Of the ways to ask for this hardware, one that a node answers to, if there is one."""
        options = need.pin.selectors if need.pin else [{}]
        nodes = self.candidates(need)
        offered = [option for option in options if any(labels_match(option, node.labels) for node in nodes)]
        selector = dict((offered or options)[0])
        if excluded := sorted(need.avoid | {node.id for node in self.nodes if self._refusal(node, need)}):
            selector.setdefault(NODE_ID_LABEL, f"!in({','.join(excluded)})")
        return selector

    def _start(self, need: Need) -> None:
        selector = self._selector(need)
        resources = {"num_cpus": need.cpus, "num_gpus": int(need.uses_gpu), "memory": need.memory or None}
        actor = WorkerActor.options(**resources, label_selector=selector or None).remote(
            max(need.cpus, 1), need.uses_gpu
        )
        member = Member(actor, need, selector)
        self._members.append(member)
        task = asyncio.create_task(self._admit(member))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _admit(self, member: Member) -> None:
        need = member.need
        try:
            node_id, member.device = await member.actor.introduce.remote()
        except ray.exceptions.RayError as error:
            if member in self._members:
                self._patience.start_failed(need, str(error).strip().splitlines()[-1])
                self.discard(member)
            return
        if node_id not in {node.id for node in self.nodes}:
            await self.refresh_nodes()
        member.node = next((node for node in self.nodes if node.id == node_id), None)
        member.placed_at = time.monotonic()
        if member.device:
            self._probed[node_id] = member.device
        if not member.suits(need):
            self.discard(member)
        self.release(member)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            if self._can_grow:
                await self.refresh_nodes()
            self._let_go()
            self._balance()

    def _let_go(self) -> None:
        waiting = Counter(waiter.need for waiter in self._waiters)
        wanted = {need: self._selector(need) for need in waiting}
        for member in list(self._members):
            need = member.need
            if member.node is None:
                if member.selector != wanted.get(need):
                    self.discard(member)
            elif member.idle_since is not None:
                in_the_way = any(
                    other.uses_gpu == need.uses_gpu and other.allows(member.node) for other in waiting
                )
                patience = _IN_THE_WAY_S if in_the_way else _GPU_IDLE_S if need.uses_gpu else _CPU_IDLE_S
                if time.monotonic() - member.idle_since > patience:
                    self.discard(member)
