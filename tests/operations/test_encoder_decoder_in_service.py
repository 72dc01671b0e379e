"""A tiny T5 from its folder to a release, and every operation on that release."""

import onnx
import pytest

import pipeline
from pipeline.core.tasks import EncodeAndGenerate
from tests.support.encoder_decoders import save_text_model
from tests.support.fleet import CPU, Fleet, InProcess, ran, rtx, statuses
from tests.support.generation import TEXTS, byte_tokenizer
from tests.support.reports import command
from tests.support.triton import ship

GRAPHS = EncodeAndGenerate.graphs
VARIANT = "t5/cpu/fp32"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder-decoder")
    fleet = Fleet(folder / "fleet", cpu=CPU, gpu=rtx("sm89"))
    fleet.model = save_text_model(fleet.folder / "t5")
    (fleet.folder / "texts.txt").write_text("\n".join(TEXTS))
    dims = {"prompt": {"min": 1, "opt": 8, "max": 64}, "sequence": {"min": 2, "opt": 8, "max": 16}}
    data = {"validation": "texts.txt"}
    fleet.models["t5"] = {"name": "t5", "source": "t5", "dims": dims, "data": data, "precisions": ["fp32"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.fleet.run.RayExecutor", InProcess(folder / "node"))
        # So that the decoders have their weights in a second file, and the encoder does not.
        patch.setattr("pipeline.runtime.graph.storage.MAX_INLINE_BYTES", 63_000)
        fleet.report = fleet.run()
        yield fleet


def release_of(fleet, variant=VARIANT):
    return fleet.out / "models" / variant / fleet.current(variant)["release"]


def assert_generates_as(model, fleet):
    expected = model.generate(**byte_tokenizer()(TEXTS, padding=True, return_tensors="pt"), max_new_tokens=8)
    with pipeline.load(fleet.out / "models" / VARIANT) as loaded:
        assert loaded.generate_ids(TEXTS, max_new_tokens=8) == expected[:, 1:].tolist()
        texts = loaded.generate(TEXTS, max_new_tokens=8)
    assert texts == byte_tokenizer().batch_decode(expected[:, 1:], skip_special_tokens=True)


def test_it_generates_what_transformers_does(fleet):
    rows = fleet.report.variants
    assert statuses(fleet.report) == {VARIANT: "validated", "t5/gpu/fp32": "built"}, [r.error for r in rows]
    assert not [warning for row in rows for warning in row.warnings if "does not use" in warning]
    assert_generates_as(fleet.model, fleet)
    assert not ran(fleet.run())


def test_its_files_have_optimums_names(fleet):
    release = release_of(fleet, "t5/gpu/fp32")
    assert {file.name for file in release.iterdir()} == {
        *("manifest.json", "assets", "decoder_model.onnx.data", "decoder_with_past_model.onnx.data"),
        *(graph + suffix for graph in GRAPHS for suffix in ("", ".onnx", ".plan")),
    }
    encoder, first, step = (onnx.load(release / f"{graph}.onnx").graph for graph in GRAPHS)
    assert not [node for graph in (encoder, first, step) for node in graph.node if node.op_type == "If"]
    assert "present.0.encoder.key" in [value.name for value in first.output]
    assert [value.name for value in step.output] == [
        "logits",
        *(f"present.0.decoder.{part}" for part in ("key", "value")),
    ]
    assert not [weight for weight in encoder.initializer if weight.name.startswith("decoder.")]
    assert not [weight for weight in step.initializer if "EncDecAttention.k" in weight.name]


def test_triton_is_told_why_it_gets_nothing(fleet, tmp_path):
    result = ship(fleet.out, tmp_path / "repository", target="cpu")
    assert result.exit_code == 0 and "it generates text" in " ".join(result.stdout.split())
    assert not list(tmp_path.glob("repository/t5*"))


@pytest.mark.slow
def test_it_is_rolled_back_judged_collected_and_verified(fleet):
    first = release_of(fleet)
    fleet.models["t5"]["targets"] = ["cpu"]
    second = save_text_model(fleet.folder / "t5", seed=1)
    assert fleet.run().ok
    assert_generates_as(second, fleet)
    withdrawn = release_of(fleet)

    assert command("rollback", fleet.out, "t5", "--target", "cpu", "--precision", "fp32").exit_code == 0
    assert "did not write it" not in command("gc", fleet.out, "--keep", 1).stdout
    assert not withdrawn.exists()
    assert command("verify", fleet.out, "--no-strict").exit_code == 0
    assert_generates_as(fleet.model, fleet)

    save_text_model(fleet.folder / "t5")
    fleet.models["t5"]["tolerance"] = {"fp32": {"max_kl": 0}}
    (row,) = fleet.run().variants
    assert row.status == "rejected" and "the very files that were rejected" in row.deployed_error
    fleet.models["t5"]["skip_passes"] = ["merge_duplicates"]  # other files, so the release's are measured
    (row,) = fleet.run().variants
    assert row.status == "rejected" and "on today's data" in row.deployed_error

    (first / "decoder_model.onnx.data").write_bytes(b"")
    damaged = command("verify", first)
    assert damaged.exit_code and "decoder_model.onnx.data" in "".join(damaged.stdout.split())
