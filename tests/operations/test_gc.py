import os
import random
import re
import shutil
import signal

import pytest

from pipeline.core.errors import UsageError
from pipeline.operations.gc import collect
from pipeline.store import open_store
from pipeline.store.folder import FolderStore
from tests.support.fleet import Fleet, ran, rtx
from tests.support.releases import flip
from tests.support.reports import command

pytestmark = pytest.mark.usefixtures("in_process")


def nights(fleet, count):
    reports = []
    for seed in range(count):
        fleet.onnx_model("net", seed)
        reports.append(fleet.run())
    return reports


def left(output):
    store = open_store(output)
    releases = {f"models/net/cpu/fp32/{name}" for name in store.folders("models/net/cpu/fp32")}
    return releases, store.folders("runs")


def contents(store):
    return {entry.path: store.read(entry.path) for entry in store.scan("") if not store.is_linked(entry.path)}


def said(result, verb):
    return sorted(line[len(verb) + 1 :] for line in result.stdout.splitlines() if line.startswith(verb))


@pytest.mark.parametrize("on_s3", [False, True])
def test_the_old_goes_and_what_is_kept_still_serves(fleet, request, on_s3):
    if on_s3:
        fleet.zoo["output"] = f"s3://{request.getfixturevalue('minio').new_bucket()}/out"
    output, reports = fleet.zoo["output"], nights(fleet, 3)
    everything = list(open_store(output).list())
    said = command("gc", output, "--keep", "2", "--dry-run").stdout
    assert re.search(r"Would remove 1 release, 1 run,", said)
    assert list(open_store(output).list()) == everything

    assert collect(output, 2).cache
    kept = reports[1:]
    assert left(output) == (
        {report.variants[0].release for report in kept},
        [report.run_id for report in kept],
    )
    assert command("verify", output).exit_code == 0 and not collect(output, 2).entries
    fleet.zoo["targets"]["ada"] = rtx("sm89")
    assert not {"export", "rewrite", "reference", "samples"} & set(ran(fleet.run()))


def test_the_current_release_stays_though_it_is_the_oldest(fleet):
    oldest = nights(fleet, 3)[0].variants[0].release
    command("rollback", fleet.out, "net", "--target", "cpu", "--precision", "fp32", "--release", oldest[-64:])
    collect(str(fleet.out), 1)
    assert left(fleet.out)[0] == {oldest}


def test_it_is_safe_at_every_step_of_a_running_job(fleet, in_process):
    nights(fleet, 1)
    execute = in_process.execute

    async def collect_after(job, on_start):
        outcome = await execute(job, on_start)
        collect(str(fleet.out), 1)  # after `publish`, the release is whole and not yet current
        return outcome

    in_process.execute = collect_after
    fleet.onnx_model("net", seed=1)
    report = fleet.run()
    assert report.ok and not any(row.outcome == "failed" for row in report.stages)
    assert command("verify", fleet.out).exit_code == 0


def test_what_a_killed_run_left_goes_once_its_mark_is_old(fleet):
    (report,) = nights(fleet, 1)
    store, half_written = open_store(fleet.out), f"models/net/cpu/fp32/{'0' * 64}"
    store.write(f"{half_written}/model.onnx", store.read(f"{report.variants[0].release}/model.onnx"))
    store.write("runs/20200101T000000.000Z-0000/logs/net/export.log", b"last words")
    os.utime(fleet.out / "runs/20200101T000000.000Z-0000/logs/net/export.log", (1, 1))
    store.write("runs/20200101T000000.000Z-0000/running", b"")
    assert not collect(str(fleet.out), 1).releases
    os.utime(fleet.out / "runs/20200101T000000.000Z-0000/running", (1, 1))
    assert list(collect(str(fleet.out), 1).releases) == [half_written]
    assert left(fleet.out) == ({report.variants[0].release}, [report.run_id])


def test_a_folder_that_is_no_output_is_left_alone(tmp_path):
    store = open_store(tmp_path)
    for path in ("runs/20200101T000000.1/run.json", "runs/20210101T000000.2/run.json", "cache/blobs/a"):
        store.write(path, b"{}")
    before = contents(store)
    with pytest.raises(UsageError, match="has no runs"):
        collect(str(tmp_path), 1)
    assert contents(store) == before


def test_what_an_interrupted_run_made_is_left_for_the_next(fleet, in_process):
    nights(fleet, 1)
    fleet.onnx_model("net", seed=1)
    in_process.before = lambda job: job.stage.name == "validate" and signal.raise_signal(signal.SIGINT)
    assert fleet.run().interrupted
    in_process.before = lambda job: None
    collect(str(fleet.out), 1)
    assert not {"export", "reference", "lower"} & set(ran(fleet.run()))


def users_files(ours, rng):
    """Look-alikes anywhere among our files, and copies of our folders."""
    folders = sorted({path[:at] for path in ours for at, letter in enumerate(path) if letter == "/"})
    names = ["notes.txt", ".draft.partial", "model.plan", "mine.log", "x/run.json", "x/manifest.json"]
    names += [f"{'ab' * 32}/model.onnx", f"data/.{'ab' * 16}.part", "20200101T000000.mine/run.json"]
    files = {f"{folder}/{rng.choice(names)}": rng.randbytes(9) for folder in folders}
    files[f"downloads/.{'ab' * 16}.partial"] = b"half a film"
    run = min(folder for folder in folders if folder.startswith("runs/"))
    for original, copy in ((f"{run}/", f"{run}.bak/"), ("models/net/", "models/net-backup/")):
        files |= {copy + path[len(original) :]: ours[path] for path in ours if path.startswith(original)}
    return files


@pytest.mark.parametrize(("on_s3", "seeds"), [(False, range(3)), (True, [3])])
def test_it_removes_what_a_dry_run_lists_and_nothing_of_a_users(fleet, request, tmp_path, on_s3, seeds):
    nights(fleet, 3)
    made = contents(open_store(fleet.out))
    root = f"s3://{request.getfixturevalue('minio').new_bucket()}" if on_s3 else tmp_path
    for seed in seeds:
        rng, store = random.Random(seed), open_store(output := f"{root}/{seed}")
        keep, theirs = rng.randint(1, 2), users_files(made, rng)
        killed = {
            f"{path.rpartition('/')[0]}/.{seed:032x}.partial": b"" for path in rng.sample(sorted(made), 3)
        }
        killed = {path: data for path, data in killed.items() if path.count("/") > 1}
        for path, data in (before := made | killed | theirs).items():
            store.write(path, data)
        listed = said(command("gc", output, "--keep", keep, "--dry-run"), "would remove")
        assert {entry.path for entry in store.scan("")} == before.keys()
        assert said(command("gc", output, "--keep", keep), "removed") == listed
        assert not collect(output, keep).entries
        after = contents(store)
        assert sorted(before.keys() - after.keys()) == listed
        assert theirs.items() <= after.items() and not killed.keys() & after.keys()
        remaining = [path.rpartition("/")[2] for path in after.keys() & made.keys()]
        for name in ("manifest.json", "model.onnx", "run.json", "report.html", "stages.arrow"):
            assert remaining.count(name) == keep


def test_nothing_is_removed_through_a_link(fleet, tmp_path):
    first, _ = nights(fleet, 2)
    release = first.variants[0].release
    places = ["cache", "cache/blobs", "runs", f"runs/{first.run_id}", "models", "models/net", release]
    for index, place in enumerate([*places, f"{release}/golden", f"{release}/model.onnx"]):
        output, outside = shutil.copytree(fleet.out, tmp_path / f"out-{index}"), tmp_path / f"disk-{index}"
        outside.mkdir()
        (output / place).symlink_to((output / place).rename(outside / "moved"))
        before = contents(open_store(outside))
        assert f"kept {place}: it is a link" in collect(str(output), 1).notes
        assert contents(open_store(outside)) == before and (output / place).is_symlink()
    (tmp_path / "link").symlink_to(fleet.out)
    assert len(collect(str(tmp_path / "link"), 1).releases) == 1


def test_a_file_that_a_user_changed_in_an_old_release_stays(fleet):
    edited = fleet.out / nights(fleet, 2)[0].variants[0].release / "model.onnx"
    flip(edited)
    assert "model.onnx: convert-fleet did not write it" in command("gc", fleet.out, "--keep", 1).stdout
    collect(str(fleet.out), 1)
    assert list(edited.parent.iterdir()) == [edited]


def test_a_removal_that_was_cut_off_is_finished_by_the_next(fleet, tmp_path, monkeypatch):
    nights(fleet, 2)
    twin = shutil.copytree(fleet.out, tmp_path / "twin")
    count, delete = len(collect(str(twin), 1).entries), FolderStore.delete

    def delete_one(store, paths):
        for path in paths:
            delete(store, [path])
            raise KeyboardInterrupt

    monkeypatch.setattr(FolderStore, "delete", delete_one)
    for _ in range(count):
        with pytest.raises(KeyboardInterrupt):
            collect(str(fleet.out), 1)
    assert contents(open_store(fleet.out)) == contents(open_store(twin))


def test_each_zoos_last_full_report_outlives_later_runs(fleet, in_process, tmp_path):
    other = Fleet(tmp_path / "other")
    other.zoo["output"] = str(fleet.out)
    other.onnx_model("theirs")
    theirs, (_, full) = other.run(), nights(fleet, 2)
    fleet.run(only=["net"])
    fleet.onnx_model("net", seed=2)
    in_process.before = lambda job: signal.raise_signal(signal.SIGINT)
    interrupted = fleet.run()
    assert interrupted.interrupted
    collect(str(fleet.out), 1)
    assert left(fleet.out)[1] == [theirs.run_id, full.run_id, interrupted.run_id]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_what_was_withdrawn_is_still_known_afterwards(fleet, is_recorded):
    good = nights(fleet, 2)[0].variants[0].release
    command("rollback", fleet.out, "net", "--target", "cpu", "--precision", "fp32")
    if not is_recorded:
        (fleet.out / "models/net/withdrawn.json").unlink()
    assert len(collect(str(fleet.out), 1).releases) == is_recorded
    for _ in range(2):
        fleet.run(force=True)
        collect(str(fleet.out), 1)
        assert left(fleet.out)[0] == {good}
    fleet.onnx_model("net", seed=2)
    assert fleet.run().variants[0].release not in (None, good)


def test_timings_go_once_no_build_uses_them(fleet):
    nights(fleet, 1)
    (shared := fleet.out / "cache/shared").mkdir(exist_ok=True)
    old, recent, strangers = (shared / f"timing-{name}" for name in ("a" * 64, "b" * 64, "notes"))
    for file in (old, recent, strangers):
        file.write_text("timings")
    for file in (old, strangers):
        os.utime(file, (0, 0))
    collect(str(fleet.out), 1)
    assert set(shared.iterdir()) == {recent, strangers}
