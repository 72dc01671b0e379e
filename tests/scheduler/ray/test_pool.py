"""The pool's decisions over hours, on a clock that the test moves. Real actors are in the other tests."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray

from pipeline.core.errors import UnschedulableError
from pipeline.core.hardware import PRODUCT_LABEL, Device
from pipeline.scheduler.jobs import Job, Pin
from pipeline.scheduler.ray import patience, pool
from pipeline.scheduler.ray.nodes import GIB, Need, Node, memory_limit, need_of
from pipeline.zoo.schema import Resources

CPU_NODE = Node("cpu", "a", cpus=4, gpus=0, memory=16 * GIB, labels={})
GPU_NODE = Node("gpu", "b", cpus=0, gpus=1, memory=0, labels={PRODUCT_LABEL: "L4"})
L4, SM89 = (Need(0, 0, Pin(True, gpu, (), wait=600)) for gpu in ("L4", "sm89"))


class World:
    """Ray as the pool sees it: actors start if there is a GPU node, unless they are `doomed`."""

    def __init__(self):
        self.now, self.nodes, self.doomed, self.alive = 0.0, [CPU_NODE, GPU_NODE], 0, 0
        self.placed_on = "gpu", Device("NVIDIA L4", 89)

    def options(self, **_):
        return self

    def remote(self, *_):
        self.alive += 1
        return SimpleNamespace(introduce=SimpleNamespace(remote=self._introduce))

    def kill(self, actor):
        self.alive -= 1

    async def _introduce(self):
        while GPU_NODE not in self.nodes:
            await asyncio.sleep(0.001)
        if self.doomed:
            self.doomed -= 1
            raise ray.exceptions.RayError("the node was preempted")
        return self.placed_on

    async def pass_time(self, seconds):
        await asyncio.sleep(0.05)
        self.now += seconds
        await asyncio.sleep(0.05)


@pytest.fixture
def story(monkeypatch):
    world = World()
    for module in (pool, patience):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(pool, "_TICK_S", 0.001)
    monkeypatch.setattr(pool, "WorkerActor", world)
    monkeypatch.setattr(pool, "live_nodes", lambda: list(world.nodes))
    monkeypatch.setattr(ray, "kill", world.kill)

    def tell(scenario):
        async def with_a_pool():
            await asyncio.wait_for(scenario(world, pool.Pool(list(world.nodes), can_grow=True)), 60)

        asyncio.run(with_a_pool())

    return tell


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_an_idle_gpu_is_let_go_and_taken_again_an_hour_later(story):
    async def scenario(world, workers):
        first = await workers.lease(L4, 0)
        workers.release(first)
        assert await workers.lease(SM89, 0) is first
        workers.release(first)
        await world.pass_time(6)
        await until(lambda: not world.alive)
        await world.pass_time(3600)
        assert await workers.lease(L4, 0) is not first and workers.gpu_seconds_held == 6

    story(scenario)


def test_missing_hardware_is_waited_for_once_and_used_when_it_comes(story):
    async def scenario(world, workers):
        world.nodes = [CPU_NODE]
        await workers.refresh_nodes()
        waiting = asyncio.ensure_future(workers.lease(L4, 0))
        await world.pass_time(599)
        assert not waiting.done() and world.alive == 1  # the demand that an autoscaler sees
        await world.pass_time(2)
        for asking in (waiting, workers.lease(L4, 0)):
            with pytest.raises(UnschedulableError, match=r"after 600 s.*1 node with no GPU"):
                await asking
        world.nodes = [CPU_NODE, GPU_NODE]
        await until(lambda: GPU_NODE in workers.nodes)
        assert (await workers.lease(L4, 0)).node == GPU_NODE

    story(scenario)


def test_one_preempted_node_does_not_end_the_use_of_its_kind(story):
    async def scenario(world, workers):
        world.doomed = 8
        assert len(await asyncio.gather(*(workers.lease(L4, 0) for _ in range(8)))) == 8

    story(scenario)


def test_workers_that_never_start_are_given_up_on(story):
    async def scenario(world, workers):
        world.doomed = 10**9
        waiting = asyncio.ensure_future(workers.lease(L4, 0))
        while not waiting.done():
            await world.pass_time(11)
        with pytest.raises(UnschedulableError, match="die as they start: the node was preempted"):
            await waiting

    story(scenario)


def test_a_freed_worker_goes_to_the_first_in_priority(story):
    async def scenario(world, workers):
        member = await workers.lease(L4, 0)
        world.doomed = 10**9
        later, sooner = (asyncio.ensure_future(workers.lease(L4, priority)) for priority in (2, 1))
        await asyncio.sleep(0)
        workers.release(member)
        assert await sooner is member and not later.done()

    story(scenario)


def test_the_demand_that_an_autoscaler_sees_grows_with_the_cluster(story):
    async def scenario(world, workers):
        world.nodes = [CPU_NODE]
        await workers.refresh_nodes()
        waiting = [asyncio.ensure_future(workers.lease(Need(1, GIB), 0)) for _ in range(100)]
        await until(lambda: world.alive)
        await world.pass_time(1)
        assert world.alive == 16
        world.nodes = [replace(CPU_NODE, cpus=40)]
        await until(lambda: world.alive > 16)
        assert world.alive == 40 and not any(each.done() for each in waiting)

    story(scenario)


def test_a_large_model_on_a_cluster_with_no_worker_yet_fits_the_node_that_comes(story):
    async def scenario(world, workers):
        world.nodes = []
        await workers.refresh_nodes()
        sizing = asyncio.ensure_future(workers.need_for(Job(None, "", 0, 20 * GIB, 60)))
        await until(lambda: world.alive)  # the demand that an autoscaler sees
        assert not sizing.done()
        world.nodes, world.placed_on = [CPU_NODE, GPU_NODE], ("cpu", None)
        assert await sizing == Need(4, 16 * GIB)

    story(scenario)


def test_an_estimate_is_cut_to_the_nodes_that_the_target_may_use():
    small = replace(CPU_NODE, cpus=2, memory=8 * GIB, labels={"pool": "blue"})
    pin = Pin(False, None, (("pool", "blue"),), wait=600)
    assert need_of(Job(None, "", 0, 20 * GIB, 60, pin), [CPU_NODE, small]) == Need(2, 8 * GIB, pin)


@pytest.mark.parametrize(
    ("checkpoint_gib", "stated", "cpus", "memory_gib", "limit_gib"),
    [
        (0.1, {}, 1, 2, 8),
        (2.2, {}, 3, 16, 32),
        (20, {}, 4, 16, 256),
        (0.1, {"cpus": 8, "memory": 64 * GIB}, 8, 64, 64),
    ],
)
def test_needs_follow_the_checkpoint_unless_the_zoo_states_them(
    checkpoint_gib, stated, cpus, memory_gib, limit_gib
):
    job = Job(None, "", 0, int(checkpoint_gib * GIB), 60, **dict(Resources(**stated)))
    assert need_of(job, [CPU_NODE, GPU_NODE]) == Need(cpus, memory_gib * GIB)
    assert memory_limit(job, CPU_NODE) == limit_gib * GIB
