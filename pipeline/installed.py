"""The versions of installed distributions, found without importing them."""

from functools import cache
from importlib import metadata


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
