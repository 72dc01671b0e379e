"""aws/cluster.yaml and the image, through the code of `ray up`. Commands are recorded, and none is run."""

import json
import re
import shlex
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import botocore.session
import pytest
from botocore.validate import validate_parameters
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws.config import _check_ami
from ray.autoscaler._private.command_runner import DockerCommandRunner
from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ruamel.yaml import YAML

INFRA = Path(__file__).parents[2] / "infra"
DOCKERFILE = (INFRA / "Dockerfile").read_text().replace("\\\n", "")
IMAGE_ENV = [pair for line in re.findall(r"^ENV (.*)", DOCKERFILE, re.M) for pair in shlex.split(line)]


@pytest.fixture
def config():
    return YAML(typ="safe").load(INFRA / "aws/cluster.yaml")


class Host:
    """In place of `subprocess`: a new instance that has Docker and NVIDIA's runtime."""

    def __init__(self):
        self.commands = []

    def check_output(self, command, **_):
        self.commands.append(command[-1])
        answers = {
            "command -v docker": "/usr/bin/docker",
            ".Config.Env": json.dumps(IMAGE_ENV),
            ".Runtimes": "nvidia-container-runtime",
            "meminfo": "MemAvailable: 30000000 kB",
        }
        return next((answer for asked, answer in answers.items() if asked in command[-1]), "").encode()

    check_call = check_output


@pytest.mark.parametrize("node_type", ["head", "cpu", "l4", "a10g"])
def test_a_container_gets_the_token_in_its_users_home_and_the_gpus_it_offers(config, node_type, monkeypatch):
    monkeypatch.setattr(commands, "load_or_create_cluster_token", lambda: "token")
    autoscaling = AutoscalingConfig(config, skip_content_hash=True)
    config["file_mounts"] = dict(autoscaling.get_config("file_mounts"))
    token_file, _ = commands._add_auth_token_file_mount(config, False)
    host = Host()
    runner = DockerCommandRunner(
        autoscaling.get_docker_config(node_type),
        log_prefix="",
        node_id="node",
        provider=SimpleNamespace(internal_ip=lambda _: "127.0.0.1"),
        auth_config=config["auth"],
        cluster_name=config["cluster_name"],
        process_runner=host,
        use_internal_ip=True,
    )
    with token_file:
        runner.run_init(as_head=node_type == "head", file_mounts=config["file_mounts"], sync_run_yet=True)
    (start,) = (command for command in host.commands if "docker run" in command)
    uid, user = re.search(r"useradd --create-home --uid (\d+) (\w+)", DOCKERFILE).groups()
    assert f"\nUSER {uid}\n" in DOCKERFILE
    assert re.findall(r"-v \S+:(\S+)", start) == [f"/home/{user}/.ray/auth_token"]
    assert "--env RAY_AUTH_MODE=token" in start
    assert ("NVIDIA_VISIBLE_DEVICES=all" in start) == ("GPU" in autoscaling.get_node_resources(node_type))


def test_ray_keeps_our_machine_image_and_each_node_is_a_valid_request(config):
    _check_ami(config)
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node_type in config["available_node_types"].values():
        assert "nvidia-driver-gpu-ubuntu-24.04" in node_type["node_config"]["ImageId"]
        validate_parameters({**node_type["node_config"], "MinCount": 1, "MaxCount": 1}, request)


def test_the_head_may_start_these_workers_and_end_no_other_instance(config):
    statements = json.loads((INFRA / "aws/head-policy.json").read_text())["Statement"]

    def allowing(action):
        (statement,) = (each for each in statements if action in each["Action"])
        return statement

    for name, node_type in config["available_node_types"].items():
        node = node_type["node_config"]
        parameter = f"arn:aws:ssm:us-east-1::parameter{node['ImageId'].removeprefix('resolve:ssm:')}"
        assert fnmatch(parameter, *allowing("ssm:GetParameters")["Resource"])
        role = f"arn:aws:iam::1:role/{node['IamInstanceProfile']['Name']}"
        assert fnmatch(role, *allowing("iam:PassRole")["Resource"]) == (name != config["head_node_type"])
    own = {f"aws:ResourceTag/{TAG_RAY_CLUSTER_NAME}": config["cluster_name"]}
    assert allowing("ec2:TerminateInstances")["Condition"] == {"StringEquals": own}
