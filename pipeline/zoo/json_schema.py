"""The JSON Schema of a zoo as people write it, for editors and for the reference page."""

from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from pipeline.zoo import schema
from pipeline.zoo.includes import ANCHORS_PREFIX
from pipeline.zoo.values import Section

_ANYWHERE = ({"type": "string", "pattern": r"\$\{"}, {"type": "null"})


def zoo_json_schema(pass_names: Sequence[str] = ()) -> dict[str, Any]:
    """It fits an included file too, so it requires no key that `defaults` or another file could give."""
    document = schema.ZooFile.model_json_schema()
    one, several = document["$defs"]["Model"]["properties"]["skip_passes"]["anyOf"]
    one["examples"] = several["items"]["examples"] = list(pass_names)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "convert-fleet zoo",
        **_as_written(schema.ZooFile, document),
        "patternProperties": {f"^{ANCHORS_PREFIX}": {}},
        "$defs": {name: _as_written(getattr(schema, name), part) for name, part in document["$defs"].items()},
    }


def _as_written(section: type[Section], resolved: dict[str, Any]) -> dict[str, Any]:
    keys = {key: _key(section, key, resolved["properties"][key]) for key in section.known_keys()}
    mapping = {"type": "object", "properties": keys, "additionalProperties": False}
    about = {"description": " ".join(resolved["description"].split())} if "description" in resolved else {}
    return about | ({"anyOf": [mapping, keys[section.shorthand]]} if section.shorthand else mapping)


def _key(section: type[Section], key: str, resolved: dict[str, Any]) -> dict[str, Any]:
    value = {name: item for name, item in resolved.items() if name not in ("title", "description", "default")}
    default = {"default": resolved["default"]} if resolved.get("default") not in (None, []) else {}
    # Not oneOf: a factory's shorthand is a string, as a path is.
    forms = [form for union in value.get("anyOf", [value]) for form in union.get("oneOf", [union])]
    forms += [form for form in _ANYWHERE if form not in forms]
    return {"description": _description(section, key), **default, "anyOf": forms}


def _description(section: type[Section], key: str) -> str:
    field = section.model_fields[key]
    text = " ".join(str(field.description).split())
    if len(choices := _choices(field.annotation)) > 1:
        text += f" The choices are {', '.join(choices[:-1])} and {choices[-1]}."
    if section is schema.Tolerance and field.is_required():
        defaults = (f"{limits[key]} in {name}" for name, limits in schema.DEFAULT_TOLERANCES.items())
        return f"{text} By default it is {', '.join(defaults)}."
    is_filled_in = section is schema.Model and key in ("targets", "tolerance")
    return f"{text} It is required." if field.is_required() and not is_filled_in else text


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    inner = get_args(annotation)
    return _choices(inner[0]) if inner and get_origin(annotation) is not dict else []
