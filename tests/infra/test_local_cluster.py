import re
import socket
import subprocess
import sys

import boto3
import pytest
from botocore.exceptions import ClientError

from infra.local_cluster import POLICY, REPOSITORY, restricted_credentials
from pipeline.reports.running import marker_path


def test_the_policy_protects_sources_releases_and_other_prefixes(minio):
    bucket = minio.new_bucket()
    for key in ("checkpoints/a", "converted/models/a", "converted/cache/a", "private/a"):
        minio.client.put_object(Bucket=bucket, Key=key, Body=b"x")
    env = restricted_credentials(minio, POLICY.read_text().replace(":::ml-fleet", f":::{bucket}"))
    keys = (env[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"))
    client = boto3.Session(*keys).client("s3", endpoint_url=minio.endpoint)
    assert client.get_object(Bucket=bucket, Key="checkpoints/a")["Body"].read() == b"x"
    for key in ("converted/cache/a", f"converted/{marker_path('run')}"):
        client.delete_object(Bucket=bucket, Key=key)
    for operation, key in [
        (client.put_object, "checkpoints/a"),
        (client.put_object, "data/b"),
        (client.delete_object, "checkpoints/a"),
        (client.delete_object, "converted/models/a"),
        (client.get_object, "private/a"),
    ]:
        with pytest.raises(ClientError, match="AccessDenied"):
            operation(Bucket=bucket, Key=key)


@pytest.mark.slow
def test_a_job_on_the_local_cluster_converts_the_starter_zoo_under_the_policy():
    steps = "ray job submit jobs/convert_fleet.py >&2; convert-fleet report s3://ml-fleet/converted"
    command = [sys.executable, REPOSITORY / "infra/local_cluster.py", "--", "sh", "-ec", steps]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "denied" not in done.stderr
    for precision in ("fp32", "int8"):
        assert re.search(rf"{precision}\W+validated", done.stdout), done.stdout
    for port in re.search(r"Ray is at \S+:(\d+), MinIO at \S+:(\d+)", done.stderr).groups():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(port)))
