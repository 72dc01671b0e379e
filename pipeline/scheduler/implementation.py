"""A digest of the code that implements a stage: its module, and ours that it imports, at any depth."""

import ast
import hashlib
import re
from functools import cache
from pathlib import Path

from pipeline.store.artifact import digest_of

_ROOT = Path(__file__).parents[2]
# These move files and word errors for every stage, and decide no result.
_PLUMBING = re.compile(
    r"pipeline(\.(store(\..+)?|core\.errors|scheduler\.(stage|workspace|cache|node_cache)))?"
)
_SCHEMA = "pipeline.zoo.schema"  # much of it is the text of the manual
# Parsing every file would take most of an unchanged run's time. A test holds this to what the parser finds.
_IMPORT = re.compile(rb"^ *(?:from (pipeline[\w.]*) import (\([^)]*\)|.+)|import (pipeline[\w.]*))", re.M)


@cache
def implementation_digest(stage: type) -> str:
    return digest_of([stage.__qualname__, {name: _read(name)[0] for name in modules_behind(stage)}])


def modules_behind(stage: type) -> set[str]:
    found: set[str] = set()
    waiting = [base.__module__ for base in stage.__mro__ if base.__module__.startswith("pipeline.")]
    while waiting:
        module = waiting.pop()
        if module not in found and not _PLUMBING.fullmatch(module):
            found.add(module)
            waiting += [module.rpartition(".")[0], *imports_of(module)]
    return found


def imports_of(module: str) -> set[str]:
    return _read(module)[1]


@cache
def _read(module: str) -> tuple[str, set[str]]:
    file = _file_of(module)
    assert file is not None
    source, names = file.read_bytes(), set()
    for package, members, whole in _IMPORT.findall(source):
        names.add((package or whole).decode())
        if (_ROOT / package.decode().replace(".", "/")).is_dir():
            names |= {f"{package.decode()}.{member.decode()}" for member in re.findall(rb"\w+", members)}
    code = _without_descriptions(source) if module == _SCHEMA else source
    return hashlib.sha256(code).hexdigest(), set(filter(_file_of, names))


def _without_descriptions(source: bytes) -> bytes:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree).encode()


@cache
def _file_of(module: str) -> Path | None:
    path = _ROOT.joinpath(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)
