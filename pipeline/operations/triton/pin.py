"""Holding Triton to the version it has, through its config, while the next one is being written."""

import json
import re

_PIN = (
    "version_policy {{ specific {{ versions: [ {served} ] }} }}  # convert-fleet is writing version {next}\n"
)
_PINNED = re.compile(r"^version_policy .* # convert-fleet is writing version (\d+)\r?\n", re.MULTILINE)
_SET_ASIDE = "# convert-fleet puts this back: "
# Comments and strings are matched only so that nothing inside them is taken for the policy.
_POLICY = re.compile(
    r"""\#.* | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | (?P<policy> \bversion_policy \s*:?\s* [{<] (?: [^{}<>] | [{<] [^{}<>]* [}>] )* [}>] (?:\s*[,;])? )""",
    re.VERBOSE,
)


def pinned(config: str, served: int, next_version: int) -> str:
    """A config may have only one `version_policy`, so the user's becomes a comment."""

    def set_aside(found: re.Match[str]) -> str:
        return f"{_SET_ASIDE}{json.dumps(found[0])}\n" if found["policy"] else found[0]

    return _PIN.format(served=served, next=next_version) + _POLICY.sub(set_aside, config)


def unpinned(config: str) -> str:
    return re.sub(f"{_SET_ASIDE}(.*)\n", lambda found: json.loads(found[1]), _PINNED.sub("", config))


def version_being_written(config: str) -> int | None:
    found = _PINNED.search(config)
    return int(found[1]) if found else None


def names_its_versions(config: str) -> bool:
    return any("specific" in (found["policy"] or "") for found in _POLICY.finditer(config))
