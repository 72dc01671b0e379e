"""The JSON Schema of a zoo as people write it, for editors."""

from typing import Any

from pipeline.zoo import schema
from pipeline.zoo.descriptions import DESCRIPTIONS
from pipeline.zoo.section import Section
from pipeline.zoo.text.includes import ANCHORS_PREFIX

_NULL = {"type": "null"}
_TEXT = {"type": "string"}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_SET_BY_THE_READER = ("path", "warnings", "inherited_dims")


def zoo_json_schema() -> dict[str, Any]:
    """It fits an included file too, so it requires no key that `defaults` or another file could give."""
    document = schema.Zoo.model_json_schema()
    sections = document.pop("$defs")
    model = {"$ref": "#/$defs/Model"}
    document["properties"] |= {
        "models": {
            "anyOf": [
                {"type": "array", "items": model},
                model,
                {"type": "object", "additionalProperties": model},
            ]
        },
        "defaults": model,
        "include": {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]},
    }
    document = _as_written(schema.Zoo, document) | {"patternProperties": {f"^{ANCHORS_PREFIX}": {}}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "convert-fleet zoo",
        **document,
        "$defs": {name: _as_written(getattr(schema, name), section) for name, section in sections.items()},
    }


def _as_written(section: type[Section], resolved: dict[str, Any]) -> dict[str, Any]:
    keys = {
        key: _key(value, DESCRIPTIONS[section.__name__][key])
        for key, value in resolved["properties"].items()
        if key not in _SET_BY_THE_READER
    }
    mapping = {"type": "object", "properties": keys, "additionalProperties": False}
    return {"anyOf": [mapping, keys[section.shorthand]]} if section.shorthand else mapping


def _key(value: dict[str, Any], description: str) -> dict[str, Any]:
    value = {keyword: setting for keyword, setting in value.items() if keyword != "title"}
    default = {"default": value.pop("default")} if value.get("default") not in (None, [], {}) else {}
    value.pop("default", None)
    # Not oneOf: a factory's shorthand is a string, as a path is.
    forms = [form for union in value.get("anyOf", [value]) for form in union.get("oneOf", [union])]
    forms += [form for form in (_VARIABLE, _NULL) if form not in forms]
    return {"description": description, **default, "anyOf": forms}
