#!/usr/bin/env python3
"""A Ray head and MinIO on this machine, to try the whole setup without a cloud.

It puts the starter zoo's checkpoint and data in a bucket, and gives the cluster only what
aws/bucket-policy.json allows. Everything listens on loopback, and is removed on the way out.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY))

from pipeline.scheduler.ray.private_ray import usable_cpus  # noqa: E402
from pipeline.zoo.starter import ZOO_FILE, write_starter  # noqa: E402
from tests.support.minio import Minio  # noqa: E402
from tests.support.ray_cluster import RayCluster  # noqa: E402

BUCKET = "ml-fleet"
POLICY = REPOSITORY / "infra" / "aws" / "bucket-policy.json"
_WEEK_S = 7 * 86400
_STARTER_KEYS = {
    "ranker.safetensors": "checkpoints/ranker.safetensors",
    "calibration.npz": "data/calibration.npz",
    "validation.npz": "data/validation.npz",
}


def restricted_credentials(minio: Minio, policy: str) -> dict[str, str]:
    """The environment of a client that may do only what the policy allows."""
    root = boto3.Session(
        minio.env["AWS_ACCESS_KEY_ID"], minio.env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1"
    )
    granted = root.client("sts", endpoint_url=minio.endpoint).assume_role(
        RoleArn="arn:minio:iam:::role/unused",
        RoleSessionName="convert-fleet",
        Policy=policy,
        DurationSeconds=_WEEK_S,
    )["Credentials"]
    return minio.env | {
        "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
        "AWS_SESSION_TOKEN": granted["SessionToken"],
    }


def put_starter_on_s3(minio: Minio, zoo: Path) -> None:
    folder = zoo.parent
    write_starter(folder)
    minio.client.create_bucket(Bucket=BUCKET)
    text = (folder / ZOO_FILE).read_text().replace("output: out", f"output: s3://{BUCKET}/converted")
    for name, key in _STARTER_KEYS.items():
        minio.client.upload_file(str(folder / name), BUCKET, key)
        text = text.replace(name, f"s3://{BUCKET}/{key}")
    zoo.write_text(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "command", nargs="*", help="after --: what to run against the cluster (default: a shell)"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]  # Nothing here may reach the user's own account or cluster.
    with (
        tempfile.TemporaryDirectory() as scratch,
        Minio(scratch) as minio,
        RayCluster(usable_cpus(), restricted_credentials(minio, POLICY.read_text())) as cluster,
    ):
        zoo = cluster.default_zoo
        put_starter_on_s3(minio, zoo)
        print(
            f"Ray is at {cluster.dashboard}, MinIO at {minio.endpoint} and the zoo at {zoo}. Try:\n"
            f"  ray job submit jobs/convert_fleet.py\n  convert-fleet report s3://{BUCKET}/converted\n"
            "Leaving the shell stops everything.",
            file=sys.stderr,
        )
        addresses = {"RAY_ADDRESS": cluster.address, "RAY_API_SERVER_ADDRESS": cluster.dashboard}
        command = options.command or [os.environ.get("SHELL", "sh")]
        return subprocess.call(command, env=os.environ | cluster.env | addresses)


if __name__ == "__main__":
    sys.exit(main())
