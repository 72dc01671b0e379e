"""Every operation, on releases of several graphs that real runs made."""

import numpy as np
import pytest

import pipeline
from pipeline.store import open_store
from tests.support.clip import add_clip, captions, pictures, processed, save_clip
from tests.support.reports import command
from tests.support.triton import served, ship


@pytest.mark.slow
def test_a_clip_is_shipped_rolled_back_held_back_collected_and_reinstated(fleet, in_process, tmp_path):
    first, repository = add_clip(fleet), tmp_path / "repository"
    inputs = processed(fleet.folder / "clip", captions(3), pictures(2))

    def assert_serves(model):
        with pipeline.load(fleet.out / "models/clip/cpu/fp32") as loaded:
            scores = loaded(inputs)["logits_per_image"]
        np.testing.assert_allclose(scores, model(**inputs).logits_per_image.detach(), atol=1e-3)
        assert command("verify", fleet.out).exit_code == 0
        assert ship(fleet.out, repository, target="cpu").exit_code == 0
        release = fleet.out / "models/clip/cpu/fp32" / fleet.current("clip/cpu/fp32")["release"]
        for graph in ("text", "image"):
            files, max_batch_size = served(open_store(repository), f"clip-{graph}")
            assert (
                files == {"model.onnx": (release / graph / "model.onnx").read_bytes()} and max_batch_size > 1
            )

    (kept,) = fleet.run().variants
    second = save_clip(fleet.folder / "clip", seed=1)
    (withdrawn,) = fleet.run().variants
    assert_serves(second)

    assert command("rollback", fleet.out, "clip", "--target", "cpu", "--precision", "fp32").exit_code == 0
    (held,) = fleet.run().variants
    assert held.release == kept.release and "Rolled back from" in " ".join(held.warnings)
    assert "did not write it" not in command("gc", fleet.out, "--keep", 1).stdout
    assert not (fleet.out / withdrawn.release).exists()
    assert_serves(first)

    assert command("reinstate", fleet.out, "clip").exit_code == 0
    assert fleet.run().ok
    assert_serves(second)
