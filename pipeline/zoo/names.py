"""Which names a model or a target may have. A name becomes one folder of the output."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase

MATCH = "{match}"
MAX_NAME_BYTES = 128

_NAME = re.compile(r"\w([\w .+=@-]*[\w+=@-])?")


def name_problem(name: str) -> str | None:
    """Why `name` cannot be used, as `cause. Remedy.`, or None if it can."""
    if len(name.encode(errors="replace")) > MAX_NAME_BYTES:
        return f"the name {name[:24]!r}... is longer than {MAX_NAME_BYTES} bytes. Shorten it."
    if not _NAME.fullmatch(unicodedata.normalize("NFC", name)):
        return (
            f"the name {name!r} cannot be a folder of the output. Start it with a letter or digit, "
            "use only those, spaces and . _ - + = @, and do not end it with a dot or space."
        )
    return None


def is_chosen(name: str, only: Sequence[str]) -> bool:
    """By the globs of `--only`."""
    return not only or any(fnmatchcase(name, glob) for glob in only)


def folded(name: str) -> str:
    """Equal for names that some file system takes for one folder."""
    return unicodedata.normalize("NFC", name).casefold()
