"""Validating one section of the tree, with pydantic's errors put in the zoo's own words and lines."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipeline.zoo.section import Section
from pipeline.zoo.text.tree import Entries, Items, Place, Problems, suggestion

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
    "tuple": ("a list", "Write it as [first, second]."),
}
_BOUNDS = {"gt": "above", "ge": "of at least", "lt": "below", "le": "of at most"}


def validated(section: type[S], written: Any, place: Place, problems: Problems, path: Keys = ()) -> S | None:
    """The section, or None after adding its problems. `path` is what messages call the section."""
    try:
        return section.model_validate(written)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    parents = {error["loc"][:-1] for error in errors}
    for error in errors:
        keys = [key for key in error["loc"] if key not in ("<location>", "<factory>", "[key]")]
        if error["type"] == "too_short" and error["loc"] in parents:
            continue  # Short only because its items were refused.
        at = _place_of(written, keys, place)
        if error["type"] == "extra_forbidden":
            problems.add(at, unknown_key(str(keys[-1]), _keys_at(section, keys[:-1]), [*path, *keys[:-1]]))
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


def _keys_at(section: type[Section], keys: Keys) -> list[str]:
    annotation: Any = section
    for key in keys:
        annotation = next(_containers(annotation))
        if get_origin(annotation) is None:
            annotation = annotation.model_fields[key].annotation
        else:
            annotation = get_args(annotation)[1 if get_origin(annotation) is dict else 0]
    return [key for key, field in next(_containers(annotation)).model_fields.items() if not field.exclude]


def _containers(annotation: Any) -> Iterator[Any]:
    """The sections, dicts and tuples that an annotation allows."""
    origin = get_origin(annotation)
    if origin in (dict, tuple) or (isinstance(annotation, type) and issubclass(annotation, Section)):
        yield annotation
    else:
        for member in get_args(annotation)[: 1 if origin is Annotated else None]:
            yield from _containers(member)
