"""The versions and places of installed packages, found without importing them."""

import sysconfig
from functools import cache
from importlib import metadata, util
from pathlib import Path


@cache
def exact_version(*distributions: str) -> str | None:
    """That of the first one that is installed."""
    for distribution in distributions:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


def installed_version(distribution: str) -> str | None:
    """Without the local part, so that a CPU and a CUDA build of one release share a cache."""
    version = exact_version(distribution)
    return version and version.partition("+")[0]


def places_of(top_level: str) -> list[Path]:
    """The file or the folders that importing the name would use."""
    try:
        spec = util.find_spec(top_level)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    files = [spec.origin] if spec.origin and spec.has_location else []
    return [Path(place) for place in spec.submodule_search_locations or files]


def is_installed(place: Path) -> bool:
    in_environment = any(place.is_relative_to(folder) for folder in _package_folders())
    return in_environment or not {"site-packages", "dist-packages"}.isdisjoint(place.parts)


@cache
def _package_folders() -> set[Path]:
    """The environment's, and wherever `pip install --target` has put our own dependencies."""
    usual = {Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")}
    return usual | {place.parent for place in places_of("numpy")}
