"""Validating one section of the tree, with pydantic's errors put in the zoo's own words and lines."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipeline.zoo.text.problems import Problems
from pipeline.zoo.text.tree import Entries, Items, Place, suggestion
from pipeline.zoo.values import Section

S = TypeVar("S", bound=Section)
Keys = Sequence[str | int]

_MAPPING = ("a mapping", "Write it as {key: value}, or on indented lines.")
_TEXT = ("one piece of text", "Give one value, in quotes if it holds brackets or a colon.")
_WHOLE = ("a whole number", "Write it in digits, such as 512.")
_NUMBER = ("a number", "Write it as 0.995 or 1e-3.")
_EXPECTED = {
    "dict": _MAPPING,
    "model": _MAPPING,
    "string": _TEXT,
    "int": _WHOLE,
    "float": _NUMBER,
    "finite": _NUMBER,
    "bool": ("true or false", "Write one of the two."),
    "byte": ("a size", "Write it as 512MB, 4GiB or a number of bytes."),
    "tuple": ("a list", "Write it as [first, second]."),
}
_BOUNDS = {"gt": "above", "ge": "of at least", "lt": "below", "le": "of at most"}


def validated(
    section: type[S], written: Any, place: Place, problems: Problems, path: Keys = (), context: Any = None
) -> S | None:
    """The section, or None after adding its problems. `path` is what messages call the section."""
    try:
        return section.model_validate(written, context=context)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    parents = {error["loc"][:-1] for error in errors}
    for error in errors:
        keys = [
            key
            for key in error["loc"]
            if key not in ("<location>", "<factory>", "<name>", "<function>", "[key]")
        ]
        if error["type"] == "too_short" and error["loc"] in parents:
            continue  # Short only because its items were refused.
        at = _place_of(written, keys, place)
        if isinstance(error["input"], type) and issubclass(error["input"], Section):  # which lacks the key
            problems.add(at, unknown_key(str(keys[-1]), error["input"].known_keys(), [*path, *keys[:-1]]))
        elif not (error["type"] == "missing" and _was_misspelt(error, errors)):
            problems.add_unless_explained(at, _message(error, [*path, *keys]))
    return None


def unknown_key(key: str, known: Sequence[str], path: Keys = ()) -> str:
    within = f" in {_dotted(path)}" if _dotted(path) else ""
    return f"unknown key {key[:60]!r}{within}. {suggestion(key, known)}"


def _was_misspelt(missing: ErrorDetails, errors: list[ErrorDetails]) -> bool:
    *parent, key = missing["loc"]
    return any(
        suggestion(str(error["loc"][-1]), [str(key)]).startswith("Did")
        for error in errors
        if error["type"] == "extra_forbidden" and list(error["loc"][:-1]) == parent
    )


def _dotted(keys: Keys) -> str:
    return ".".join(key for key in keys if isinstance(key, str))


def _message(error: ErrorDetails, keys: Keys) -> str:
    name, kind, context = _dotted(keys) or "this", error["type"], error.get("ctx", {})
    if kind == "value_error":
        return f"{name}: {context['error']}"
    if kind == "missing" and isinstance(keys[-1], str):
        return f"{name} is missing. Add '{keys[-1]}:' with its value."
    if kind in ("missing", "too_long"):
        return f"{name} takes two values. Write it as [first, second]."
    if kind in ("too_short", "string_too_short"):
        return f"{name} is empty. Give it a value, or leave the key out."
    if kind == "literal_error":
        return f"{name} is {_shown(error['input'])}, and only {context['expected']} is known. Change it."
    for bound, words in _BOUNDS.items():
        if bound in context:
            return (
                f"{name} is {error['input']}, which is out of range. Give a value {words} {context[bound]}."
            )
    expected, remedy = _EXPECTED.get(kind.partition("_")[0], (f"valid ({error['msg']})", "Correct it."))
    if "args" in keys:  # They may hold a secret, and this text goes to the webhook.
        return f"{name} must be {expected}. {remedy}"
    return f"{name} must be {expected}, and is {_shown(error['input'])}. {remedy}"


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, str) and "://" in value:
        return "an address"  # It may be a secret.
    return "empty" if value is None else repr(str(value)[:60])


def _place_of(written: Any, keys: Keys, place: Place) -> Place:
    """The line of the innermost of `keys` that was written. Shorthands leave some of them out."""
    for key in keys:
        if isinstance(written, Entries) and isinstance(key, str) and key in written:
            written, place = written[key], written.place_of(key)
        elif isinstance(written, Items) and isinstance(key, int) and key < len(written):
            written = written[key]
            place = getattr(written, "place", place)
    return place
