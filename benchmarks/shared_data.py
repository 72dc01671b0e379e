"""Many small models that share a folder of one-sample files: what is kept of it, and what is downloaded.

Stages run in this process, without Ray. The night with no change is `convert-fleet run` as a user types it.
"""

import argparse
import io
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from pipeline.store import open_store
from tests.support.flaky_proxy import FlakyProxy
from tests.support.fleet import Fleet, InProcess, weights
from tests.support.minio import Minio


def fill(uri: str, count: int) -> None:
    store = open_store(uri)

    def write(seed: int) -> None:
        np.save(content := io.BytesIO(), weights(seed, 32))
        store.write(f"{seed}.npy", content.getvalue())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(count)))


def first_run(fleet: Fleet) -> None:
    executor = InProcess(fleet.folder / "node")
    with (
        patch("pipeline.fleet.run.RayExecutor", executor),
        redirect_stdout(io.StringIO()),
    ):  # the stages' logs
        if not fleet.run().ok:
            sys.exit("The first run failed.")


def quiet_night(fleet: Fleet) -> tuple[float, float]:
    """The driver's CPU seconds, and its peak resident megabytes."""
    driver, before, peak = fleet.start(), os.times(), 0
    while driver.poll() is None:
        peak = max(peak, driver.memory_info().rss)
        time.sleep(0.05)
    if driver.returncode:
        sys.exit((fleet.folder / "driver.log").read_text()[-3000:])
    return sum(os.times()[2:4]) - sum(before[2:4]), peak / 1e6


def sharing(folder: Path, data: str, models: int) -> Fleet:
    fleet = Fleet(folder)
    for seed in range(models):
        fleet.onnx_model(f"net-{seed}", seed, data={"validation": data}, validation={"samples": 64})
    return fleet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--files", type=int, default=20_000, help="in the folder; the prefix has a tenth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Minio(scratch) as minio:
        os.environ.update(minio.env)
        fill(folder := f"{scratch}/samples", options.files)
        first_run(fleet := sharing(Path(scratch, "local"), folder, options.models))
        records = sum(file.stat().st_size for file in fleet.out.glob("cache/**/*.json"))
        print(f"{options.models} models, {options.files:,} files: {records / 1e6:.1f} MB of records")
        print("nothing changed: {:.1f} CPU s, {:.0f} MB".format(*quiet_night(fleet)), flush=True)

        fill(prefix := f"s3://{minio.new_bucket()}/samples", options.files // 10)
        with FlakyProxy(minio.port) as proxy:
            fleet = sharing(Path(scratch, "s3"), prefix, 1)
            fleet.zoo["buckets"] = {prefix.split("/")[2]: {"endpoint": proxy.endpoint}}
            first_run(fleet)
        downloaded = {request for request in proxy.requests if request.endswith(".npy")}
        print(f"of {options.files // 10:,} files on S3, {len(downloaded):,} were downloaded")


if __name__ == "__main__":
    main()
