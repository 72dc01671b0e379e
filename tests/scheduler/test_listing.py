import pytest

from pipeline.core.errors import NotFoundError
from pipeline.scheduler.inputs.listing import list_matches, list_source
from pipeline.store import open_store


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path):
    uri = (
        str(tmp_path)
        if request.param == "folder"
        else f"s3://{request.getfixturevalue('minio').new_bucket()}/ml"
    )
    for path in (
        "a/model.pt",
        "a/model.pt.bak",
        "a/deep/model.pt",
        "b c/model.pt",
        "b c/.DS_Store",
        ".hidden/model.pt",
    ):
        open_store(uri).write(path, path.encode())
    return uri


def paths(listing):
    return sorted(entry.path for entry in listing.files)


def test_a_source_is_one_file_or_a_folder_without_its_hidden_files(root):
    assert paths(list_source(f"{root}/a/model.pt", {})) == [""]
    assert paths(list_source(f"{root}/b c", {})) == paths(list_source(f"{root}/b c/", {})) == ["model.pt"]
    with pytest.raises(NotFoundError, match="a/model does not exist"):
        list_source(f"{root}/a/model", {})


def test_a_star_stays_within_one_name(root):
    matches = list_matches(f"{root}/*/model.pt", {})
    assert matches == {name: list_source(f"{root}/{name}/model.pt", {}) for name in ("a", "b c")}
    assert paths(list_matches(f"{root}/*/", {})["a"]) == ["deep/model.pt", "model.pt", "model.pt.bak"]


@pytest.mark.hub
def test_a_hub_name_resolves_to_a_commit_and_one_form_of_its_weights():
    listing = list_source("hf://sentence-transformers/all-MiniLM-L6-v2", {})
    assert len(listing.commit) == 40 and listing.location.endswith(f"@{listing.commit}")
    assert "1_Pooling/config.json" in paths(listing)
    assert [path for path in paths(listing) if not path.endswith((".json", ".txt", ".py"))] == [
        "model.safetensors"
    ]
