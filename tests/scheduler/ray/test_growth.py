"""A run on a cluster that gains a node."""

import asyncio
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from pipeline.fleet import conversion
from tests.support.fleet import wait_until


def pending_actors(cluster):
    """Those that no node has room for, which is what an autoscaler adds nodes for."""
    headers = {"Authorization": f"Bearer {cluster.env['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"{cluster.dashboard}/api/v0/actors?limit=10000", headers=headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        actors = json.load(response)["data"]["result"]["result"]
    return sum(actor["state"] == "PENDING_CREATION" and not actor["node_id"] for actor in actors)


def test_the_window_has_a_floor_and_a_ceiling():
    assert [conversion.window_for(count) for count in (0, 8, 64, 10**6)] == [16, 32, 256, 1024]


def test_waiting_work_asks_for_a_node_and_more_models_start_when_it_joins(ray_cluster, fleet, monkeypatch):
    started, finishing, convert = [], [], conversion._ModelConversion.convert

    async def linger(self, priority, error):
        """No model ends, so only a wider window can start another. The first really asks for workers."""
        started.append(priority)
        work = asyncio.create_task(convert(self, priority, error) if priority == 0 else asyncio.sleep(0))
        while not finishing:
            await asyncio.sleep(0.05)
        work.cancel()

    monkeypatch.setattr(conversion._ModelConversion, "convert", linger)
    cpus = ray_cluster.cpus + 1
    for index in range(30):
        fleet.onnx_model(f"net{index}", resources={"cpus": cpus})
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(fleet.run, address=ray_cluster.address)
        try:
            wait_until(lambda: len(started) >= 16 and pending_actors(ray_cluster))
            assert len(started) == 16
            with ray_cluster.node(cpus=cpus):
                wait_until(lambda: len(started) >= 4 * (ray_cluster.cpus + cpus))
                assert len(started) == 4 * (ray_cluster.cpus + cpus)
                finishing.append(True)
                running.result()
        finally:
            finishing.append(True)
    assert started == list(range(30))
