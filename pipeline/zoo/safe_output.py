"""Refusing an output that a run would read back as its input, or that would be gone after the run."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.core.errors import UsageError
from pipeline.store import is_local
from pipeline.zoo.schema import Zoo

_WRITTEN_FOLDERS = ("models", "runs", "cache")
_DEPTH_OF_A_RELEASE = 4  # below models/
_RAYS_UPLOADS = "runtime_resources"  # where a node unpacks a job's --working-dir

Parts = Sequence[str]


def require_safe_output(zoo: Zoo) -> None:
    if is_local(zoo.output) and _RAYS_UPLOADS in _parts(zoo.output):
        raise UsageError(
            f"The output {zoo.output} is in Ray's copy of --working-dir, which Ray deletes after the job",
            "Give an absolute path or s3://bucket/prefix, as `output:` or with --output.",
        )
    written = [_parts(f"{zoo.output}/{name}") for name in _WRITTEN_FOLDERS]
    for uri, role in _inputs(zoo).items():
        for reached in _reached_from(uri):
            if any(_overlaps(reached, folder) for folder in written):
                raise UsageError(
                    f"The output {zoo.output} overlaps {uri}, {role}, so runs would read what they write",
                    "Put the output beside the sources and data, or name those more narrowly.",
                )


def _inputs(zoo: Zoo) -> dict[str, str]:
    found: dict[str, str] = {}
    for model in zoo.models:
        named = {
            "source": model.source,
            "base": model.base,
            "calibration data": model.data.calibration,
            "validation data": model.data.validation,
            "labels": model.data.labels and model.data.labels.file,
            "tokenizer": model.preprocess and model.preprocess.tokenizer,
        }
        found |= {uri: f"the {role} of {model.name}" for role, uri in named.items() if isinstance(uri, str)}
    for name, target in zoo.targets.items():
        found |= dict.fromkeys(target.builder.plugins, f"a plugin of the target {name}")
    return found


def _parts(uri: str) -> Parts:
    return Path(os.path.realpath(uri)).parts if is_local(uri) else list(filter(None, uri.split("/")))


def _reached_from(uri: str) -> Iterator[Parts]:
    """The location itself, and wherever the links in it lead, since listings follow them."""
    yield _parts(uri)
    if not is_local(uri):
        return
    pattern = "*".join(map(glob.escape, uri.split("*")))
    paths, seen = glob.glob(pattern) if "*" in uri else [uri], set()  # noqa: PTH207 - Path.glob is not absolute
    while paths:
        real = os.path.realpath(paths.pop())
        if real not in seen:
            seen.add(real)
            yield Path(real).parts
            paths += _links_under(real)


def _links_under(folder: str) -> Iterator[str]:
    try:
        children = [child for child in os.scandir(folder) if not child.name.startswith(".")]
    except OSError:  # a file, or a folder whose listing will say what is wrong with it
        return
    for child in children:
        if child.is_symlink():
            yield child.path
        elif child.is_dir():
            yield from _links_under(child.path)


def _overlaps(location: Parts, written: Parts) -> bool:
    """`location` may be a pattern. A listing leaves out hidden folders, and a star matches none."""
    if not all(_matches(part, name) for part, name in zip(location, written, strict=False)):
        return False
    if any(name.startswith(".") for name in written[len(location) :]):
        return False
    # A pattern that only passes through, as `*/*/model.pt` does, finds nothing of ours.
    rest = location[len(written) :]
    passes_through = any("*" in part for part in location[: len(written)]) and set(rest) - {"*"}
    return not passes_through or len(rest) > _DEPTH_OF_A_RELEASE


def _matches(part: str, name: str) -> bool:
    if "*" not in part:
        return part == name
    return not name.startswith(".") and bool(re.fullmatch(".+".join(map(re.escape, part.split("*"))), name))
