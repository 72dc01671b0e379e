"""The product as a new user gets it: installed outside the checkout, with no extras, on a private Ray."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pyarrow.feather
import pytest
from packaging.requirements import Requirement

from tests.support.ray_cluster import REPOSITORY
from tests.support.system import require

pytestmark = pytest.mark.slow

# In a namespace with only loopback, the kernel counts each try to reach any other address as having no route.
# As the first process of its own PID namespace, the shell also sees whatever is left behind.
ONLY_LOOPBACK = """
set -e
ip link set lo up
convert-fleet init
convert-fleet run zoo.yaml
nstat --ignore --noupdate --zeros IpOutNoRoutes Ip6OutNoRoutes | awk '/NoRoutes/ { print "no route:", $2 }'
for status in /proc/[0-9]*/status; do
  [ "$status" = /proc/1/status ] || grep -qs '^State:.Z' "$status" || echo "left: $(head -1 "$status")"
done
"""
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is now."""
    require(shutil.which("git"), "git is not installed")
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(REPOSITORY / "pipeline", folder / "pipeline")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "snapshot"]):
        call("git", *arguments, cwd=folder)
    return folder


def install(requirement, folder):
    """A new environment with the package and exactly what it declares, linked from ours to save 6 GB."""
    venv.create(folder, symlinks=True)
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", requirement)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    waiting, seen = [(next(metadata.distributions(name="convert-fleet", path=[str(site)])), "")], set()
    while waiting:
        distribution, extra = waiting.pop()
        for needed in map(Requirement, distribution.requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                found = metadata.distribution(needed.name)
                assert needed.specifier.contains(found.version, prereleases=True), needed
                fresh = {(found.name, name) for name in ("", *needed.extras)} - seen
                seen |= fresh
                waiting += [(found, name) for _, name in fresh]
    for distribution in map(metadata.distribution, {name for name, _ in seen}):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "AWS_", "ORT_", "PYTHONPATH"))
    }
    (folder / "home").mkdir()
    return {**kept, "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "HOME": str(folder / "home")}


def published(folder):
    (report,) = folder.glob("out/runs/*/variants.arrow")
    return pyarrow.feather.read_table(report).to_pylist()


def test_from_a_wheel_it_stays_on_loopback_and_leaves_nothing_behind(clone, tmp_path):
    isolates = shutil.which("ip") and shutil.which("unshare") and subprocess.call([*UNSHARE, "true"]) == 0
    require(isolates, "needs iproute2, and leave to make a network namespace with unshare")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", clone)
    environment = install(next((tmp_path / "dist").iterdir()), tmp_path / "env")
    scratch_before = set(Path("/tmp").glob("cf-*"))
    output = call(*UNSHARE, "sh", "-c", ONLY_LOOPBACK, cwd=tmp_path, env=environment).splitlines()
    assert {row["status"] for row in published(tmp_path)} == {"validated"}
    assert {line for line in output if line.startswith(("no route:", "left:"))} == {"no route: 0"}
    assert set(Path("/tmp").glob("cf-*")) <= scratch_before
    assert not list((tmp_path / "env/home").glob("*ray*"))


def test_from_a_git_url_it_runs_and_names_a_missing_extra(clone, tmp_path):
    environment = install(f"git+file://{clone}", tmp_path / "env")
    call("convert-fleet", "init", cwd=tmp_path, env=environment)
    zoo = tmp_path / "zoo.yaml"
    zoo.write_text(
        zoo.read_text().replace("# ada:", "ada:") + "  - {name: hub, source: 'hf://timm/resnet18.a1_in1k'}\n"
    )
    assert subprocess.call(["convert-fleet", "run", "zoo.yaml"], cwd=tmp_path, env=environment) == 1
    for row in published(tmp_path):
        extra = "hub" if row["model"] == "hub" else "rtx" if row["target"] == "ada" else None
        assert f"convert-fleet[{extra}]" in row["error"] if extra else row["status"] == "validated"
