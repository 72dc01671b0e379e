import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline.core.errors import UsageError
from pipeline.operations.gc import collect
from pipeline.runtime.checkout import check_out
from pipeline.runtime.current import Current, promote, read_current
from pipeline.runtime.manifest import as_proven, release_id, write_validation
from pipeline.runtime.recommendation import Recommendation, read_recommendation, write_recommendation
from pipeline.runtime.run_ids import new_run_id
from pipeline.store import open_store
from pipeline.store.folder import FolderStore
from tests.support.fleet import weights
from tests.support.outputs import FP32, INT8, current, reissue, roll_back, stamps
from tests.support.releases import flip
from tests.support.reports import command
from tests.support.triton import ship, tree


def test_production_serves_what_staging_does_and_a_second_promotion_writes_nothing(outputs):
    outputs.night(1)
    assert "2 promoted" in outputs.promote()
    x = weights(7, 3, 32)
    with pipeline.load(outputs.production / FP32.folder) as model:
        np.testing.assert_allclose(model({"x": x})["y"], x @ weights(1, 32, 16), atol=1e-4)
    assert len(list(outputs.production.rglob("manifest.json"))) == 2
    assert not list(outputs.production.glob("runs/*")) and not (outputs.production / "cache").exists()
    before = stamps(outputs.production)
    assert outputs.promote() == "2 unchanged.\n"
    assert stamps(outputs.production) == before


def test_through_buckets_a_release_arrives_whole_and_is_sent_once(outputs, minio):
    first, second = (f"s3://{minio.new_bucket()}/out" for _ in range(2))
    for hop in itertools.pairwise((outputs.staging, first, second, outputs.production)):
        assert "2 promoted" in command("promote", *hop).stdout
        assert command("promote", *hop).stdout == "2 unchanged.\n"
    assert command("verify", outputs.production).exit_code == 0
    assert command("diff", second, outputs.staging).stdout.endswith(": 2 unchanged.\n")


def test_the_other_commands_work_in_an_output_that_only_promotions_filled(outputs, tmp_path):
    outputs.promote_nights(0, 1, 2)
    assert "Removed 2 releases" in command("gc", outputs.production, "--keep", 2).stdout
    roll_back(outputs.production)
    assert outputs.serves(FP32) == outputs.serves(INT8) == 1
    assert "1 written" in ship(outputs.production, tmp_path / "triton", target="cpu").stdout


def test_a_dry_run_says_the_same_and_writes_nothing(outputs):
    foreseen = outputs.promote("--dry-run").splitlines()
    assert not outputs.production.exists()
    assert [line for line in foreseen if "dry run" not in line] == outputs.promote().splitlines()


def test_only_takes_the_models_that_match_and_refuses_a_glob_that_matches_none(outputs):
    reissue(outputs.staging, model="other")
    outputs.promote("--only", "oth*")
    assert [folder.name for folder in outputs.production.glob("models/*")] == ["other"]
    with pytest.raises(UsageError, match=r"--only nte matches no model.*net, other"):
        outputs.promote("--only", "net", "--only", "nte")


def test_a_wrong_place_is_refused(outputs, tmp_path):
    (tmp_path / "link").symlink_to(outputs.staging)
    for same in (outputs.staging, tmp_path / "link", outputs.staging / "models/net"):
        with pytest.raises(UsageError, match="Give another output"):
            command("promote", outputs.staging, same)
    (outputs.production / "models/of/something/else").mkdir(parents=True)
    with pytest.raises(UsageError, match="holds no release"):
        command("promote", outputs.production, outputs.staging)


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json", "../current.json"])
def test_what_is_damaged_in_staging_is_not_promoted_and_the_rest_is(outputs, name):
    outputs.promote()
    outputs.night(1)
    flip(outputs.staging / FP32.folder / outputs.release(1) / name)
    assert name.removeprefix("../") in outputs.promote(exit_code=1)
    assert (outputs.serves(FP32), outputs.serves(INT8)) == (0, 1)


def test_a_file_that_is_spoiled_on_its_way_never_becomes_current(outputs, monkeypatch):
    def upload(store, file, path, sha256, real=FolderStore.upload):
        real(store, file, path, sha256)
        flip(store.root / path)

    monkeypatch.setattr(FolderStore, "upload", upload)
    assert "did not arrive as it was sent" in outputs.promote(exit_code=1)
    assert current(outputs.production) is None


def test_what_is_damaged_in_production_is_copied_again(outputs):
    outputs.promote()
    flip(outputs.production / FP32.folder / outputs.release(0) / "model.onnx")
    (outputs.production / INT8.folder / outputs.release(0, INT8) / "manifest.json").unlink()
    assert "2 updated" in outputs.promote()
    assert command("verify", outputs.production).exit_code == 0


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_rollback", [False, True])
def test_a_kill_at_any_write_leaves_whole_releases_and_the_next_promotion_finishes(
    outputs, monkeypatch, is_rollback
):
    """Each promotion is killed after one write, so every write is once the last. Golden cases apart."""
    outputs.promote_nights(1)
    if is_rollback:
        roll_back(outputs.staging)
    else:
        outputs.night(2)
    written = []

    def deadly(real, position):
        def write(store, *arguments):
            real(store, *arguments)
            if (path := arguments[position]).startswith("models/") and "/golden/" not in path:
                written.append(path)
                raise Killed

        return write

    monkeypatch.setattr(FolderStore, "write", deadly(FolderStore.write, 0))
    monkeypatch.setattr(FolderStore, "upload", deadly(FolderStore.upload, 1))
    for _ in range(12):
        try:
            outputs.promote()
            break
        except Killed:
            for variant in (FP32, INT8):
                with check_out(
                    open_store(outputs.production), f"{variant.folder}/{current(outputs.production, variant)}"
                ):
                    pass
    assert outputs.serves(FP32) == outputs.serves(INT8) == (0 if is_rollback else 2)
    assert len(written) == len(set(written)) >= 6


def test_after_ctrl_c_no_model_goes_live(outputs, monkeypatch):
    other = reissue(outputs.staging, model="other").variant
    is_copying, is_closing = threading.Event(), threading.Event()

    def upload(store, file, path, sha256, real=FolderStore.upload):
        if path.startswith("models/net/"):
            is_copying.wait()
            raise KeyboardInterrupt
        is_copying.set()
        is_closing.wait()
        real(store, file, path, sha256)

    def shutdown(pool, *, real=ThreadPoolExecutor.shutdown, **options):
        if is_copying.is_set():
            is_closing.set()
        real(pool, **options)

    monkeypatch.setattr(FolderStore, "upload", upload)
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shutdown)
    outputs.promote(exit_code=130)
    assert current(outputs.production, other) is None


def test_a_rollback_during_the_copying_stops_the_promotion(outputs, monkeypatch):
    outputs.promote()
    outputs.night(1)

    def upload(*arguments, real=FolderStore.upload):
        real(*arguments)
        if current(outputs.staging) == outputs.release(1):
            roll_back(outputs.staging, FP32)

    monkeypatch.setattr(FolderStore, "upload", upload)
    assert "while it was being copied" in outputs.promote(exit_code=1)
    assert outputs.serves(FP32) == outputs.serves(INT8) == 0


def test_gc_beside_a_promotion_keeps_what_has_been_copied(outputs, monkeypatch):
    outputs.promote()
    outputs.night(1)

    def upload(store, file, path, sha256, real=FolderStore.upload):
        real(store, file, path, sha256)
        if path.endswith((".onnx", "manifest.json")):
            assert not collect(str(outputs.production), keep=1).releases

    monkeypatch.setattr(FolderStore, "upload", upload)
    outputs.promote()
    assert command("verify", outputs.production).exit_code == 0 and outputs.serves() == 1


def test_a_later_validation_follows_without_the_files(outputs):
    manifest, staging = reissue(outputs.staging, status="built"), open_store(outputs.staging)
    release, production = release_id(manifest.to_bytes()), open_store(outputs.production)
    outputs.promote()
    first = read_current(production, FP32)
    write_validation(staging, release, manifest)
    promote(staging, FP32, Current(release, "validated", "", new_run_id(staging)))
    assert "It has been validated since.\n" in outputs.promote()
    assert as_proven(production, release, manifest) == as_proven(staging, release, manifest)
    now = read_current(production, FP32)
    assert (first.status, now.status, now.since) == ("built", "validated", first.run_id)
    assert outputs.promote() == "2 unchanged.\n"


def test_the_recommendation_follows_once_its_variant_has(outputs):
    staging, production = open_store(outputs.staging), open_store(outputs.production)

    def recommend(precision):
        write_recommendation(staging, "net", "cpu", Recommendation(precision, "Fast.", new_run_id(staging)))

    recommend("fp32")
    assert "net/cpu: fp32. Fast." in outputs.promote()
    outputs.night(1)
    recommend("int8")
    flip(graph := outputs.staging / INT8.folder / outputs.release(1, INT8) / "model.onnx")
    outputs.promote(exit_code=1)
    assert read_recommendation(production, "net", "cpu").precision == "fp32"
    flip(graph)
    outputs.promote()
    assert read_recommendation(production, "net", "cpu").precision == "int8"


def test_staging_can_neither_write_nor_remove_what_production_gave_triton(outputs, tmp_path):
    outputs.promote_nights(0, 1)
    roll_back(outputs.production)
    ship(outputs.production, repository := tmp_path / "served", target="cpu")
    before = tree(repository)
    assert "--take-over net" in ship(outputs.staging, repository, target="cpu").stdout
    command("retire", outputs.staging, "net")
    ship(outputs.staging, repository, target="cpu")
    assert tree(repository) == before
    moved = outputs.production.rename(tmp_path / "moved")
    assert "1 unchanged" in ship(moved, repository, target="cpu").stdout
