import asyncio
import fcntl
import secrets
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

import boto3

TOOLS = Path(__file__).parents[2] / ".tools"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def conda_program(package, program):
    """A program from conda-forge, installed under .tools/ the first time it is needed."""
    prefix = TOOLS / package
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other test process may want it too
        if not (prefix / "bin" / program).exists():
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(package, prefix))
    return str(prefix / "bin" / program)


async def _install(package, prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


class Minio:
    """A real S3 server on loopback. `env` is what a client needs to reach it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "convert-fleet",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.Session(
            self.env["AWS_ACCESS_KEY_ID"], self.env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1"
        ).client("s3", endpoint_url=self.endpoint)

    def __enter__(self):
        settings = {
            "HOME": str(self.folder),
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
        }
        command = [conda_program("minio-server", "minio"), "server", str(self.folder / "data"), "--quiet"]
        self.process = subprocess.Popen(
            [*command, "--address", f"127.0.0.1:{self.port}"], env=settings, stdout=subprocess.DEVNULL
        )
        for _ in range(600):
            try:
                urllib.request.urlopen(f"{self.endpoint}/minio/health/cluster", timeout=5).close()
                return self
            except OSError:
                time.sleep(0.1)
        self.__exit__()
        raise TimeoutError("MinIO did not start")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return name
