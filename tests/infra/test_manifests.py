import os
import re
import shlex
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN
from ruamel.yaml import YAML

from pipeline.api import load_zoo
from pipeline.core import hardware

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"


def documents(name):
    return list(YAML(typ="safe").load_all(INFRA / name))


(RAY_JOB,) = documents("kuberay/rayjob.yaml")
CLUSTER = RAY_JOB["spec"]["rayClusterSpec"]
GROUPS = [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]]
PODS = [group["template"]["spec"] for group in GROUPS]
CRON_JOB, *_ = documents("kuberay/cronjob.yaml")
CRON_POD = CRON_JOB["spec"]["jobTemplate"]["spec"]["template"]["spec"]
DOCKERFILE = (INFRA / "Dockerfile").read_text()
GUIDE = (ROOT / "docs/guides/deploying.md").read_text()


def kuberay_as_the_autoscaler_sees_it():
    return _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "c", "namespace": "n"}, "spec": CLUSTER}
    )


def aws_as_the_autoscaler_sees_it():
    config = prepare_config(documents("aws/cluster.yaml")[0])
    validate_config(config)
    return config


@pytest.mark.parametrize("config", [kuberay_as_the_autoscaler_sees_it, aws_as_the_autoscaler_sees_it])
def test_each_gpu_target_selects_one_group_that_scales_from_zero(config):
    groups = [group for group in config()["available_node_types"].values() if group["resources"].get("GPU")]
    gpus = [target.gpu for target in load_zoo(ROOT / "configs/nightly.yaml").targets.values() if target.gpu]
    assert len(groups) == len(gpus) == 2
    for gpu in gpus:
        (group,) = (g for g in groups if hardware.labels_match(hardware.selectors(gpu, {})[0], g["labels"]))
        assert group["min_workers"] == 0 < group["max_workers"]
        by_capability = hardware.selectors(f"sm{hardware.compute_capability(gpu)}", {})
        assert all(hardware.labels_match(selector, group["labels"]) for selector in by_capability)


@pytest.mark.parametrize("config", [kuberay_as_the_autoscaler_sees_it, aws_as_the_autoscaler_sees_it])
@pytest.mark.parametrize(("gpu", "group"), [("L4", "l4"), ("sm89", "l4"), ("A10G", "a10g"), ("sm86", "a10g")])
def test_rays_autoscaler_starts_the_right_node_for_a_waiting_build(config, gpu, group):
    ((label, wanted),) = hardware.selectors(gpu, {})[0].items()
    values = wanted.removeprefix("in(").removesuffix(")").split(",")
    waiting = ResourceRequestUtil.make({"GPU": 1}, label_selectors=[[(label, LABEL_OPERATOR_IN, values)]])
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=AutoscalingConfig(config(), skip_content_hash=True).get_node_type_configs(),
        resource_requests=ResourceRequestUtil.group_by_count([waiting]),
    )
    launches = ResourceDemandScheduler().schedule(request).to_launch
    assert {launch.instance_type: launch.count for launch in launches} == {"cpu": 1, group: 1}


@pytest.mark.parametrize("file", ["kuberay/rayjob.yaml", "kuberay/raycronjob.yaml", "aws/cluster.yaml"])
def test_the_entrypoint_is_in_the_image_and_names_a_zoo(file):
    ((script, zoo),) = re.findall(r"/app/(\S+\.py) /app/(\S+\.yaml)", (INFRA / file).read_text())
    assert (ROOT / script).stat().st_mode & 0o111
    assert load_zoo(ROOT / zoo).output.startswith("s3://ml-fleet/converted")
    for folder in (Path(script).parts[0], Path(zoo).parts[0]):
        assert f"COPY --chown=fleet {folder} {folder}\n" in DOCKERFILE


def test_the_image_copies_files_that_exist_and_installs_extras_that_exist():
    copied = {
        name
        for line in re.findall(r"^COPY (?:--\S+ )?(.*)", DOCKERFILE, re.M)
        for name in shlex.split(line)[:-1]
    }
    assert [name for name in copied if not (ROOT / name).exists()] == []
    assert copied == set(re.findall(r"^!(.*)", (INFRA / "Dockerfile.dockerignore").read_text(), re.M))
    extras = set(re.search(r"ARG EXTRAS=(.*)", DOCKERFILE)[1].split(","))
    assert extras <= set(metadata.metadata("convert-fleet").get_all("Provides-Extra")) - {"rtx"}


def test_the_ray_job_has_token_auth_and_secrets_only_by_reference():
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert f"ray=={CLUSTER['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert RAY_JOB["spec"]["shutdownAfterJobFinishes"]
    for pod in PODS:
        (container,) = pod["containers"]
        assert "env" not in container
        assert container["envFrom"] == [{"secretRef": {"name": "convert-fleet"}}]


def test_the_image_installs_the_tensorrt_that_the_guide_names(tmp_path):
    triton, version = re.search(
        r"Triton (\S+)\.\nARG TENSORRT_VERSION=(\d+(?:\.\d+){3})\n", DOCKERFILE
    ).groups()
    assert f"TensorRT {version}" in GUIDE and f"tritonserver:{triton}-py3" in GUIDE
    (install,) = re.findall(r"^RUN (.*pip install.*)", DOCKERFILE.replace("\\\n", ""), re.M)
    script = f'pip() {{ printf "%s\\n" "$@"; }}; {install}'
    env = os.environ | {"TENSORRT_VERSION": version}
    words = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=env, text=True).split()
    (written,) = tmp_path.iterdir()
    assert (
        written.read_text() == f"tensorrt=={version}\n"
        and words[words.index(written.name) - 1] == "--constraint"
    )


def test_the_guide_states_the_driver_that_the_pinned_cuda_needs():
    (cuda,) = re.findall(r"^cuda-toolkit==(\d+)", (ROOT / "constraints.txt").read_text(), re.M)
    assert f"driver {({'13': 580})[cuda]} or later" in GUIDE


def test_every_pod_runs_as_the_account_that_has_the_role_and_pulls_the_current_zoo():
    (account,) = documents("kuberay/serviceaccount.yaml")
    for pod in PODS:
        assert pod["serviceAccountName"] == account["metadata"]["name"]
        assert pod["containers"][0]["imagePullPolicy"] == "Always"
        assert pod["restartPolicy"] == "Never"  # KubeRay refuses any other with autoscaler v2


def test_the_eks_nodes_have_room_for_every_pod_at_once():
    groups = documents("aws/eks-nodes.yaml")[0]["managedNodeGroups"]
    free = {group["instanceType"]: group for group in groups}
    assert all(name.endswith(".2xlarge") for name in free)  # 8 CPUs and 32 GiB, less the system's share
    for pod, spec in zip(PODS, GROUPS, strict=True):
        group = free[pod.get("nodeSelector", {}).get("node.kubernetes.io/instance-type", "m6i.2xlarge")]
        asked = pod["containers"][0]["resources"]["requests"]
        cpus, memory, disk = (int(asked[key].rstrip("Gi")) for key in ("cpu", "memory", "ephemeral-storage"))
        assert cpus < 8 and memory <= 28 and disk + 40 <= 0.85 * group["volumeSize"]  # 40 for the image
        assert {taint["key"] for taint in group.get("taints", [])} == {
            toleration["key"] for toleration in pod.get("tolerations", [])
        }
        if group["minSize"] == 0:
            (advertised,) = (
                size for tag, size in group["tags"].items() if tag.endswith("/ephemeral-storage")
            )
            assert disk <= int(advertised.rstrip("Gi")) < group["volumeSize"]
        group["maxSize"] -= spec.get("maxReplicas", 1)
    assert all(group["maxSize"] >= 0 for group in groups)


def test_the_ray_cron_job_runs_the_same_job():
    (cron,) = documents("kuberay/raycronjob.yaml")
    assert cron["spec"] == {"schedule": CRON_JOB["spec"]["schedule"], "jobTemplate": RAY_JOB["spec"]}
    assert len(cron["metadata"]["name"]) <= 36


_KUBECTL = """#!/bin/sh
echo "$1" >> calls
[ "$1" = get ] || exit 0
state=$(head -n 1 states); tail -n +2 states > rest; mv rest states
[ "$state" != unreachable ] && printf %s "$state"
"""


@pytest.mark.parametrize(
    ("states", "creates", "code"),
    [
        (["", "RayJob ", "RayJob Running", "unreachable", "RayJob Complete"], True, 0),
        (["RayJob Failed", "RayJob Running", "RayJob Failed"], True, 1),
        (["", "RayJob ValidationFailed"], True, 1),
        (["RayJob Complete", "RayJob Running", ""], True, 1),
        (["RayJob Running", "RayJob Running", "RayJob Complete"], False, 0),
        (["unreachable"], False, 1),
    ],
)
def test_the_cron_job_waits_for_its_run_and_never_starts_a_second(tmp_path, states, creates, code):
    assert CRON_JOB["spec"]["concurrencyPolicy"] == "Forbid"
    (tmp_path / "states").write_text("".join(f"{state}\n" for state in states))
    for name, script in (("kubectl", _KUBECTL), ("sleep", "#!/bin/sh\n")):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    command = CRON_POD["containers"][0]["command"]
    assert f"rayjob {RAY_JOB['metadata']['name']} " in command[-1]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, timeout=30)
    calls = (tmp_path / "calls").read_text().split()
    assert (done.returncode, calls.count("get")) == (code, len(states))
    assert [call for call in calls if call != "get"] == ["delete", "create"] * creates
