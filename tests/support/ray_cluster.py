"""Real Ray nodes on loopback, each ended by its process ids."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from pipeline.scheduler.ray.child import die_with_parent
from pipeline.scheduler.ray.private_ray import quiet_home
from pipeline.scheduler.ray.supervisor import kill_tree
from tests.support.minio import free_port

REPOSITORY = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
STAND_IN = Path(__file__).parent / "gpu_stand_in"

# `ray start --address` refuses the setting that keeps a node on loopback, so join as ray.cluster_utils does.
JOIN = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = dict(min_worker_port=0, max_worker_port=0, node_manager_port=0, dashboard_agent_listen_port=None)
small = dict(object_store_memory=80 << 20, include_log_monitor=False)
Node(RayParams(node_ip_address="127.0.0.1", **ports, **small, **json.loads(sys.argv[1])), head=False)
print("Ray runtime started")
signal.pause()
"""


class Node(NamedTuple):
    id: str
    process: psutil.Popen  # the parent of all its processes


class RayCluster:
    """`address` is for a driver. `env` is what a driver or `ray job submit` needs to be let in."""

    def __init__(self, cpus=2, env=None):
        self.cpus = cpus
        self.folder = Path(tempfile.mkdtemp(prefix="cf-", dir="/tmp"))  # short, for the sockets below it
        self.port, self.dashboard_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.dashboard = f"http://127.0.0.1:{self.dashboard_port}"
        self.default_zoo = self.folder / "zoo.yaml"  # what a job with no arguments runs, once it exists
        self.env = {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            **(env or {}),
        }

    def __enter__(self):
        flags = ["--head", "--block", "--node-ip-address=127.0.0.1", f"--port={self.port}"]
        flags += [f"--temp-dir={self.folder}", f"--num-cpus={self.cpus}", f"--object-store-memory={80 << 20}"]
        flags += [f"--dashboard-port={self.dashboard_port}", f"--ray-client-server-port={free_port()}"]
        flags += [
            f"--dashboard-agent-listen-port={free_port()}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        zoo = {"CONVERT_FLEET_ZOO": str(self.default_zoo)}
        self.head = self._start([BIN / "ray", "start", *flags], zoo).process
        return self

    def __exit__(self, *_):
        stop(self.head)
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def node(self, cpus=0, gpu=None, labels=None, env=None):
        """One more node. `gpu` is what its probe will find, as `NVIDIA L4:89`."""
        options = {
            "gcs_address": self.address,
            "num_cpus": cpus,
            "num_gpus": int(bool(gpu)),
            "labels": labels,
        }
        stand_in = {"PYTHONPATH": str(STAND_IN), "STAND_IN_GPU": gpu} if gpu else {}
        node = self._start([sys.executable, "-c", JOIN, json.dumps(options)], {**stand_in, **(env or {})})
        try:
            yield node
        finally:
            stop(node.process)
            self._wait_until_listed_as_dead(node)

    def _wait_until_listed_as_dead(self, node):
        """So that the next test does not plan for a node that is gone."""
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"{self.dashboard}/api/v0/nodes", headers=headers)
        for _ in range(300):
            with urllib.request.urlopen(request, timeout=60) as response:
                listed = json.load(response)["data"]["result"]["result"]
            if not any(entry["node_id"] == node.id and entry["state"] == "ALIVE" for entry in listed):
                return
            time.sleep(0.2)

    def _start(self, command, env):
        own = Path(tempfile.mkdtemp(dir=self.folder))
        log = own / "start.log"
        settings = {
            "HOME": quiet_home(self.folder),
            "CONVERT_FLEET_WORKER_HOME": str(Path.home()),
            "CONVERT_FLEET_NODE_CACHE": str(own / "cache"),
            "PYTHONUNBUFFERED": "1",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # So that the head soon notices a node that was stopped.
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_initial_delay_ms": "0",
        }
        with log.open("wb") as output:
            process = psutil.Popen(
                command,
                cwd=REPOSITORY,
                env={**os.environ, **self.env, **settings, **env},
                stdout=output,
                stderr=subprocess.STDOUT,
                preexec_fn=die_with_parent,
            )
        deadline = time.monotonic() + 180
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                stop(process)
                raise RuntimeError(f"A Ray node did not start:\n{log.read_text()}")
            time.sleep(0.1)
        (raylet,) = [child for child in process.children() if child.name() == "raylet"]
        node_id = next(word for word in raylet.cmdline() if word.startswith("--node_id="))
        return Node(node_id.partition("=")[2], process)


def stop(process):
    kill_tree(process)
    process.wait()
