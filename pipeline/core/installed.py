"""The versions and places of installed packages, found without importing them."""

import sysconfig
from functools import cache
from importlib import metadata, util
from pathlib import Path

FULL_PACKAGE, LIGHT_PACKAGE = "convert-fleet", "convert-fleet-serve"


@cache
def exact_version(*distributions: str) -> str | None:
    """That of the first one that is installed."""
    for distribution in distributions:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


def is_light_install() -> bool:
    return exact_version(FULL_PACKAGE) is None and exact_version(LIGHT_PACKAGE) is not None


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


def is_installed(place: Path | str) -> bool:
    path = f"{place}/"
    return path.startswith(_package_folders()) or "/site-packages/" in path or "/dist-packages/" in path


@cache
def _package_folders() -> tuple[str, ...]:
    """The environment's, and wherever `pip install --target` has put our own dependencies."""
    usual = {Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")}
    return tuple(f"{folder}/" for folder in usual | {place.parent for place in places_of("numpy")})
