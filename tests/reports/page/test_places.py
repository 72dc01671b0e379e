"""The page in its folder, in a bucket and saved by `--html`: its links, its paths and its logs."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pipeline.reports.record import record_run
from pipeline.store import open_store
from tests.support.reports import command, run, scored, stage, variant

LOG = "logs/bert/int8-quantize.log"
RELEASE = "models/resnet/cpu/int8/abc"


def fill(output):
    store = open_store(output)
    record_run(store, run(scored(score=0.9), run_id="1"))
    store.write(f"{RELEASE}/manifest.json", b'{"model": "resnet"}')
    store.write(f"runs/2/{LOG}", b"the first line\n" + b"trying\n" * 99 + b"the last line\n")
    rejected = variant("bert", precision="int8", status="rejected", error="Too far.", log=LOG)
    record_run(store, run(scored(), rejected, run_id="2", stages=[stage(log="logs/resnet/export.log")]))
    return output


def assert_shows_the_tail_and_copies_the_path(page, output):
    page.locator("#attention summary").press("Enter")
    expect(page.locator("#attention .tail")).to_contain_text("the last line")
    expect(page.locator("#attention .path")).to_contain_text(f"{output}/runs/2/{LOG}")
    page.locator(".cell.validated").press("Enter")
    expect(page.locator("dialog details")).to_contain_text(f"{output}/runs/2/logs/resnet/export.log")
    page.get_by_role("button", name="Copy the release's path").press("Enter")
    page.keyboard.press("Escape")
    page.locator("#filter").press("Control+v")
    expect(page.locator("#filter")).to_have_value(f"{output}/{RELEASE}")
    page.click("#clear")


def assert_its_links_open(page):
    page.click(".cell.rejected")
    page.locator("dialog").get_by_role("link", name=LOG).click()
    expect(page.locator("body")).to_contain_text("the first line")
    page.go_back()
    page.get_by_role("button", name="Close").click()
    page.click(".cell.validated")
    page.get_by_role("link", name=RELEASE).click()
    expect(page.locator("body")).to_contain_text('"model": "resnet"')
    page.go_back()
    page.click(".history a")
    expect(page).to_have_title("resnet/cpu/int8 · convert-fleet run 1")


def test_in_a_folder_even_after_it_was_moved(page, tmp_path):
    output = fill(tmp_path / "my out #1")
    page.goto((output / "runs/2/report.html").as_uri())
    assert_shows_the_tail_and_copies_the_path(page, output)
    shutil.move(output, tmp_path / "moved")
    page.goto((tmp_path / "moved/runs/2/report.html").as_uri())
    assert_its_links_open(page)


def test_saved_from_a_folder(page, tmp_path):
    output = fill(tmp_path / "my out #1")
    command("report", output, "--html", tmp_path / "saved.html")
    page.goto((tmp_path / "saved.html").as_uri())
    assert_shows_the_tail_and_copies_the_path(page, output)
    assert_its_links_open(page)


def test_served_by_a_bucket(minio, page):
    bucket = minio.new_bucket()
    output = fill(f"s3://{bucket}/out")
    anyone = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{bucket}/*",
    }
    minio.client.put_bucket_policy(
        Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone]})
    )
    page.goto(f"{minio.endpoint}/{bucket}/out/runs/2/report.html")
    assert_shows_the_tail_and_copies_the_path(page, output)
    assert_its_links_open(page)


@pytest.mark.parametrize("way", ["saved", "signed"])
def test_from_a_private_bucket_it_has_the_tails_and_no_dead_link(minio, page, tmp_path, way):
    bucket = minio.new_bucket()
    output = fill(f"s3://{bucket}/out")
    if way == "saved":
        command("report", output, "--html", tmp_path / "saved.html")
        page.goto((tmp_path / "saved.html").as_uri())
    else:
        page.goto(
            minio.client.generate_presigned_url(
                "get_object", {"Bucket": bucket, "Key": "out/runs/2/report.html"}
            )
        )
    assert_shows_the_tail_and_copies_the_path(page, output)
    expect(page.locator("a:not([href^='#'])")).to_have_count(0)


def test_the_runs_that_181fee3_stored(page, tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "stored/181fee3.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    command("report", tmp_path / "out", "--html", tmp_path / "saved.html")
    page.goto((tmp_path / "saved.html").as_uri() + "#variant=net/cpu/int8")
    expect(page.locator(".history tbody tr")).to_have_count(2)
    expect(page.locator("dialog details")).to_contain_text("logs/net/int8-quantize.log")
    expect(page.locator("#changes")).to_contain_text("Relative error")
