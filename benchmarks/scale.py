"""Many small models on MinIO: time per model, the driver's memory, and the cost of a night with no change.

Each run is `convert-fleet run` as a user types it, on a private Ray. All figures are from one invocation.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).parents[1]))
import pipeline
from tests.support.flaky_proxy import FlakyProxy
from tests.support.fleet import COMMAND, Fleet
from tests.support.minio import Minio

_TURNS = 7  # of each side, so that a machine whose speed drifts slows them alike


def upload_zoo(folder: Path, minio: Minio, count: int) -> Fleet:
    """Models that all differ, behind one `*` source."""
    fleet, bucket = Fleet(folder), minio.new_bucket()
    for seed in range(count):
        model = fleet.onnx_model("net", seed)
        minio.client.upload_file(str(folder / "net.onnx"), bucket, f"sources/{seed}/model.onnx")
    fleet.models = {"all": {**model, "name": "net-{match}", "source": f"s3://{bucket}/sources/*/model.onnx"}}
    fleet.zoo["output"] = f"s3://{bucket}/out"
    return fleet


def timed_run(fleet: Fleet) -> tuple[float, float]:
    """Wall seconds, and the driver's peak resident megabytes."""
    started, peak = time.perf_counter(), 0
    driver = fleet.start()
    while driver.poll() is None:
        peak = max(peak, driver.memory_info().rss)
        time.sleep(0.05)
    if driver.returncode:
        sys.exit((fleet.folder / "driver.log").read_text()[-3000:])
    return time.perf_counter() - started, peak / 1e6


def working_seconds(fleet: Fleet) -> float:
    """From the first stage on a worker to the last, which leaves out Ray's start."""
    rows = pipeline.read_report(fleet.zoo["output"], table="stages").to_pylist()
    starts = [row["started_at"] for row in rows if row["node"] not in (None, "driver")]
    return max(starts) - min(starts)


def requests_in_a_run(fleet: Fleet, minio: Minio) -> int:
    with FlakyProxy(minio.port) as proxy:
        if fleet.start(env={"AWS_ENDPOINT_URL": proxy.endpoint}).wait():
            sys.exit("The run through the counting proxy failed.")
        return len(proxy.requests)


def head_seconds(fleet: Fleet, minio: Minio, count: int) -> float:
    bucket = fleet.zoo["output"].split("/")[2]
    started = time.perf_counter()
    for _ in range(count):
        minio.client.head_object(Bucket=bucket, Key="sources/0/model.onnx")
    return time.perf_counter() - started


def best_seconds(*command: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    return min(once() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", type=int, default=1000, help="the larger zoo; the smaller is a tenth of it"
    )
    large = parser.parse_args().models
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as scratch, Minio(scratch) as minio:
        os.environ.update(minio.env)
        per_model = []
        for count in (large // 10, large):
            fleet = upload_zoo(Path(scratch, str(count)), minio, count)
            wall_s, peak_mb = timed_run(fleet)
            per_model.append(working_seconds(fleet) / count)
            print(
                f"{count} models: {wall_s:.0f} s, {per_model[-1]:.3f} s each, driver {peak_mb:.0f} MB",
                flush=True,
            )
        print(f"time per model at {large} against {large // 10}: {per_model[1] / per_model[0]:.2f}x")

        requests = requests_in_a_run(fleet, minio)
        turns = [(timed_run(fleet)[0], head_seconds(fleet, minio, requests)) for _ in range(_TURNS)]
        quiet_s, heads_s = map(mean, zip(*turns, strict=True))
        print(f"nothing changed: {requests / large:.2f} requests a model, {quiet_s:.1f} s")
        print(f"  against as many HEAD requests in a row ({heads_s:.1f} s): {quiet_s / heads_s:.2f}x")

        imports_s = best_seconds(sys.executable, "-c", "import torch, ray")
        for arguments in (["check", str(fleet.save())], ["--help"]):
            ratio = best_seconds(*COMMAND, *arguments) / imports_s
            print(f"{arguments[0]} against importing torch and ray: {ratio:.3f}x")


if __name__ == "__main__":
    main()
