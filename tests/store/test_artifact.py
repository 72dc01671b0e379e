from hypothesis import given
from hypothesis import strategies as st

from pipeline.store.artifact import Artifact, Blob

files = st.dictionaries(
    st.text("ab/", min_size=1, max_size=4),
    st.builds(Blob, st.text("01", min_size=2, max_size=2), st.just(1)),
    max_size=4,
)


@given(files, files)
def test_digests_are_equal_exactly_when_names_and_contents_are(one, other):
    assert (Artifact(one).digest == Artifact(other).digest) == (one == other)
    moved = {path: Blob(blob.sha256, blob.size, "s3://elsewhere") for path, blob in reversed(one.items())}
    assert Artifact(moved).digest == Artifact(one).digest


@given(files, files)
def test_a_subfolder_is_untouched_by_its_neighbours(one, other):
    assert (Artifact(one).under("x") | Artifact(other).under("xy")).subfolder("x") == Artifact(one)
