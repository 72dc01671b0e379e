import json

import pytest

from pipeline.core.errors import UsageError
from pipeline.runtime.current import read_current
from pipeline.runtime.manifest import read_manifest
from pipeline.runtime.run_ids import time_in
from pipeline.store import open_store
from pipeline.store.artifact import file_sha256
from tests.support.outputs import FP32, INT8, roll_back
from tests.support.releases import flip
from tests.support.reports import HOSTILE, command


def status(output, *flags):
    return json.loads(command("status", output, "--json", *flags).stdout)


def test_it_says_what_is_current_since_when_and_from_which_checkpoint(outputs):
    outputs.night(2)
    fp32, int8 = status(outputs.staging)["variants"]
    sha256 = file_sha256(outputs.nights[0].parent / "fleet/net.onnx")
    run_id = read_manifest(open_store(outputs.staging), f"{FP32.folder}/{fp32['release']}").run_id
    assert (fp32["release"], int8["release"]) == (outputs.release(2), outputs.release(2, INT8))
    assert list(fp32["checkpoint"].values()) == [sha256]
    assert fp32["since"] == time_in(run_id).strftime("%Y-%m-%dT%H:%M:%SZ")
    assert fp32["recommended"] != int8["recommended"]
    header, first, *_, last = command("status", outputs.staging).stdout.splitlines()
    assert "score" not in header and last.endswith("serves 2 variants of 1 model.")
    assert first.split()[:3] == ["net/cpu/fp32", "validated", fp32["release"][:12]] and sha256[:12] in first


def test_a_promoted_release_is_current_since_the_promotion(outputs):
    outputs.promote()
    fp32, _ = status(outputs.production)["variants"]
    promoted = time_in(read_current(open_store(outputs.production), FP32).run_id)
    assert (fp32["since"], fp32["promoted_from"]) == (f"{promoted:%Y-%m-%dT%H:%M:%SZ}", str(outputs.staging))


def test_it_names_a_rollback_and_the_variant_that_still_serves_its_checkpoint(outputs):
    outputs.night(1)
    roll_back(outputs.staging, INT8)
    found = status(outputs.staging)
    assert [(each["rolled_back"], each["withdrawn"]) for each in found["variants"]] == [
        (False, True),
        (True, False),
    ]
    assert [(each["release"], each["every_variant"]) for each in found["withdrawn"]] == [
        (outputs.release(1, INT8), True)
    ]
    assert "WITHDRAWN" in command("status", outputs.staging).stdout
    command("reinstate", outputs.staging, "net")
    assert not status(outputs.staging)["withdrawn"]


def test_a_retired_model_is_not_listed_as_served(outputs):
    command("retire", outputs.staging, "net", "--reason", HOSTILE)
    found, text = status(outputs.staging), command("status", outputs.staging).stdout
    assert all(each["retired"] and not each["recommended"] for each in found["variants"])
    assert [each["reason"] for each in found["retired"]] == [HOSTILE]
    assert "serves 0 variants" in text and "\x1b" not in text


def test_a_damaged_record_is_named_and_hides_no_other(outputs):
    flip(outputs.staging / INT8.folder / "current.json")
    result = command("status", outputs.staging, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, len(found["variants"]), list(found["errors"])) == (1, 1, ["net/cpu/int8"])
    with pytest.raises(UsageError, match="holds no release"):
        command("status", outputs.production)
