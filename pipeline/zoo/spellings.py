"""The ways people write a value, each turned into the one that the program uses.

Every function also takes its own result, and raises ValueError with `cause. Remedy.` as the message.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pipeline.zoo.text.tree import Text, suggestion

DTYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")

_DTYPE_ALIASES = {
    "float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "double": "float64",
    "fp64": "float64", "long": "int64", "boolean": "bool",
}  # fmt: skip
PRECISION_ALIASES = {
    "float32": "fp32", "float": "fp32", "f32": "fp32", "float16": "fp16", "half": "fp16", "f16": "fp16",
    "bfloat16": "bf16", "i8": "int8", "float8": "fp8",
}  # fmt: skip
BACKEND_ALIASES = {"trt": "tensorrt", "rtx": "tensorrt-rtx", "ort": "onnxruntime"}

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    "ms": 0.001,
}
_WORDS = {"true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}


def _letters(word: str) -> str:
    return re.sub(r"[-_ ]", "", word.lower())


def one_of(choices: Any, aliases: Mapping[str, str] | None = None) -> Callable[[Any], str]:
    """Case, hyphens and underscores do not matter. `choices` is a Literal or a tuple."""
    names = get_args(choices) or choices
    known = {_letters(name): name for name in names} | dict(aliases or {})

    def choose(value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(f"one word is due here. Use one of: {', '.join(names)}.")
        if _letters(value) not in known:
            raise ValueError(f"{value[:60]!r} is not known. {suggestion(value, names)}")
        return known[_letters(value)]

    return choose


def dtype(value: Any) -> str:
    bare = re.sub(r"^(torch|np|numpy)\.", "", value) if isinstance(value, str) else value
    return one_of(DTYPES, _DTYPE_ALIASES)(bare)


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def unique(values: Iterable[Any]) -> tuple:
    return tuple(dict.fromkeys(values))


def typed(value: Any) -> Any:
    """Plain Python data, with unquoted scalars read as YAML 1.2 reads them."""
    if isinstance(value, dict):
        return {typed(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Text):
        return value
    if value.quoted:
        return str(value)
    if re.fullmatch(r"[-+]?\d+(_\d+)*", value):
        return int(value)
    if re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", value):
        return int(value, 0)
    if re.fullmatch(rf"[-+]?{_NUMBER}", value):
        return float(value)
    return _WORDS.get(value.lower(), str(value))


def whole_number(value: Any) -> Any:
    """`1e3` as well as `1000`."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return float(value)
    return value


def digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"[-+]?\d+", value) else value


def axis(value: Any) -> int | str:
    value = digits(value)
    if isinstance(value, int) and value > 0:
        return value
    terms = [term.strip() for term in value.split("+")] if isinstance(value, str) else []
    if terms and all(term.isidentifier() and term != "None" for term in terms):
        return " + ".join(terms)
    raise ValueError(
        f"{value} is neither a size above 0 nor a name. Name a dynamic axis, such as batch, or write a sum "
        "of names, such as past + new. Then give each name a range under dims:."
    )


def output(value: Any) -> int | str:
    if not isinstance(value, str | int):
        raise ValueError("an output is a key or a position. Write it as logits or 0.")
    return position if type(position := typed(value)) is int else str(value)


def seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(rf"-?{_NUMBER}", value):
        return value
    part = rf"\s*({_NUMBER})\s*([a-z]+)"
    parts = re.findall(part, value.lower()[:60])
    if not re.fullmatch(f"(?:{part})+", value.lower()[:60]) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{value[:60]!r} is not a duration. Write it as 90, 45s, 20m or 1h30m.")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def byte_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?", value.lower())
    if not size:
        raise ValueError(f"{value[:60]!r} is not a size. Write it as 512MB, 4GiB or a number of bytes.")
    power = "kmgt".index(size[2]) + 1 if size[2] else 0
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


def local_path(value: str, written: Any) -> str:
    """Absolute. A relative path starts at the file in which `written` stands."""
    folder = written.place.file.parent if isinstance(written, Text) else Path.cwd()
    return os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111 - Path raises on ~nobody


def location(*schemes: str) -> Callable[[Any], Any]:
    """An absolute path, or a URI with one of the schemes."""
    allowed = ", ".join(f"{scheme}://" for scheme in schemes)

    def locate(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not value.strip() or re.search(r"[\x00-\x1f]", value):
            raise ValueError(f"the path is empty or holds a control character. Give a path or {allowed}.")
        uri = re.fullmatch(r"([A-Za-z][\w+.-]*):(/+)(.*)", value)
        if uri is None:
            # A pattern that ends in a slash matches only folders.
            return local_path(value, value) + "/" * ("*" in value and value.endswith("/"))
        scheme, slashes, rest = uri[1].lower(), uri[2], uri[3]
        if scheme == "file":
            return local_path(f"/{rest}", value)
        if scheme not in schemes or slashes != "//" or not rest:
            raise ValueError(
                f"a location that starts with {scheme}:{slashes} is of no use here. Give a path or {allowed}."
            )
        without_credentials(value)
        return f"{scheme}://{rest}"

    return locate


def without_credentials(uri: str) -> str:
    if re.match(r"\w+://([^/]*@|[^/@]*:[^@]*[^\d/@][^@]*@)", uri) and not uri.startswith("hf://"):
        raise ValueError("credentials do not belong in a zoo. Use AWS_ACCESS_KEY_ID or an AWS profile.")
    return uri


def web_address(value: str) -> str:
    # The value is not quoted: a webhook's address is a secret.
    if not re.match(r"https?://[^/\s]+\S*$", value):
        raise ValueError("this is not a web address. Start it with https:// or http://.")
    return value


def code_reference(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    module, _, name = value.rpartition(":")
    if _is_dotted(name) and module.endswith(".py"):
        return f"{local_path(module, value)}:{name}"
    if _is_dotted(name) and _is_dotted(module):
        return str(value)
    raise ValueError(f"{value[:200]!r} names no callable. Write file.py:callable or package.module:callable.")


def _is_dotted(text: str) -> bool:
    return all(word.isidentifier() for word in text.split("."))
