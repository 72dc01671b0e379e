"""What a candidate that has passed means for a variant's current release. Nothing here reads or writes."""

from dataclasses import replace
from enum import Enum, auto

from pipeline.conversion.release.standing import Standing
from pipeline.core.backends import TRAITS
from pipeline.core.layout import release_path
from pipeline.core.signature import Signature
from pipeline.runtime.manifest import Manifest


class Decision(Enum):
    PUBLISH = auto()  # as a new release
    KEEP = auto()  # the current release is just as good
    RENEW = auto()  # only the pointer changes: the same files have other inputs, or have now been run
    REFUSE = auto()  # it was only built, and the current release was validated


def decide(candidate: Manifest, inputs: str, standing: Standing | None, *, force: bool = False) -> Decision:
    """`inputs` is the digest of the source, code, data and options that the candidate was made from."""
    if standing is None or not standing.is_whole:
        return Decision.PUBLISH
    current, published = standing.current, standing.manifest
    may_stay = not force and not published.shows_args and _calls(published) == _calls(candidate)
    is_as_proven = current.status in (candidate.status, "validated")
    if may_stay and is_as_proven and current.inputs == inputs and _is_built_alike(candidate, published):
        return Decision.KEEP
    if (current.status, candidate.status) == ("validated", "built"):
        return Decision.REFUSE
    has_same_files = (published.source.digest, published.files) == (candidate.source.digest, candidate.files)
    # One engine may serve several GPUs, and yet a release loads only where its manifest says.
    loads_alike = TRAITS[candidate.backend].gpu == "none" or _is_built_alike(candidate, published)
    if may_stay and has_same_files and loads_alike:
        return Decision.RENEW
    return Decision.PUBLISH


def _calls(manifest: Manifest) -> dict[str, Signature]:
    """What each graph was proved for, which `load` holds callers to. The same files may serve other dims."""
    return {name: replace(graph.signature, outputs=()) for name, graph in manifest.graphs.items()}


def _is_built_alike(one: Manifest, other: Manifest) -> bool:
    """Two builds of one graph may differ in their bytes, and that is no reason for a new release."""
    traits = TRAITS[one.backend]
    engines = dict.fromkeys(release_path(name, traits.artifact) for name in one.graphs if traits.builds)
    built_for = [{name: graph.built_for for name, graph in side.graphs.items()} for side in (one, other)]
    return built_for[0] == built_for[1] and {**one.files, **engines} == {**other.files, **engines}
