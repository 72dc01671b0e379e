"""The values of a zoo that say where something is: paths, addresses and code."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pipeline.zoo.text.tree import Text


def local_path(value: str, written: Any = None) -> str:
    """Absolute. A relative path starts at the file in which `written` stands."""
    folder = written.place.file.parent if isinstance(written, Text) else Path.cwd()
    return os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111 - Path raises on ~nobody


def _location(value: Any, *, schemes: tuple[str, ...]) -> Any:
    """An absolute path, or a URI with one of the schemes."""
    if not isinstance(value, str):
        return value
    remedy = f"Give a path, or an address that starts with {' or '.join(f'{name}://' for name in schemes)}."
    if not value.strip() or re.search(r"[\x00-\x1f]", value):
        raise ValueError(f"the path is empty or holds a control character. {remedy}")
    uri = re.fullmatch(r"([A-Za-z][\w+.-]*):(/+)(.*)", value)
    if uri is None:
        # A pattern that ends in a slash matches only folders.
        return local_path(value, value) + "/" * ("*" in value and value.endswith("/"))
    scheme, slashes, rest = uri[1].lower(), uri[2], uri[3]
    if scheme == "file":
        return local_path(f"/{rest}", value)
    if scheme not in schemes or slashes != "//" or not rest:
        raise ValueError(f"this key cannot take a location that starts with {scheme}:{slashes}. {remedy}")
    _without_credentials(value)
    return f"{scheme}://{rest}"


def _without_credentials(uri: str) -> str:
    if re.match(r"\w+://([^/]*@|[^/@]*:[^@]*[^\d/@][^@]*@)", uri) and not uri.startswith("hf://"):
        raise ValueError("credentials do not belong in a zoo. Use AWS_ACCESS_KEY_ID or an AWS profile.")
    return uri


def _web_address(value: str) -> str:
    if not re.match(r"https?://[^/\s]+\S*$", value):  # It is not quoted: a webhook's address is a secret.
        raise ValueError("this is not a web address. Start it with https:// or http://.")
    return value


def _code_reference(value: Any) -> Any:
    """/absolute/file.py:callable or package.module:callable."""
    if not isinstance(value, str):
        return value
    module, _, name = value.rpartition(":")
    is_file = module.endswith(".py")
    if all(word.isidentifier() for word in (name if is_file else f"{module}.{name}").split(".")):
        return f"{local_path(module, value) if is_file else module}:{name}"
    raise ValueError(f"{value[:200]!r} names no callable. Write file.py:callable or package.module:callable.")


Location = Annotated[str, BeforeValidator(partial(_location, schemes=("s3",)))]
SourceLocation = Annotated[str, BeforeValidator(partial(_location, schemes=("s3", "hf")))]
WebAddress = Annotated[str, AfterValidator(_web_address)]
Endpoint = Annotated[WebAddress, AfterValidator(_without_credentials)]
CodeReference = Annotated[str, BeforeValidator(_code_reference)]
