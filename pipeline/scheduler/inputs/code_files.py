"""Which files and packages a user's callable depends on, found by reading imports and running nothing."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from pipeline.core.errors import ModelError
from pipeline.core.installed import installed_version, is_installed, places_of
from pipeline.scheduler.inputs.fetch_stage import Fetch
from pipeline.scheduler.usercode.callers import OWN_PACKAGE
from pipeline.store import open_store

_distributions = cache(metadata.packages_distributions)


@dataclass(frozen=True)
class CodeFiles:
    entry: str  # module:callable
    folders: tuple[Fetch, ...]  # the local files under each import root; the first has the entry
    packages: dict[str, str]
    roots: dict[str, tuple[str, ...]]  # in import order, with the names of those files; some may have none


def find_code(reference: str, zoo_folder: Path) -> CodeFiles:
    location, _, attribute = reference.rpartition(":")
    if location.endswith(".py"):
        file = Path(location)
        root, module = _importable_as(file)
        scan = _Scan([root, file.parent, zoo_folder])
    else:
        module, scan = location, _Scan([zoo_folder])
    scan.follow(module)
    folders = tuple(_listing(root, files) for root, files in scan.files.items() if files)
    versions = {
        name: installed_version(name) for module in sorted(scan.installed) for name in _providers(module)
    }
    roots: dict[str, tuple[str, ...]] = {}
    for root, files in scan.files.items():
        names = sorted(file.relative_to(root).as_posix() for file in files)
        real = str(root.resolve())  # where `..` leads from
        roots[real] = (*roots.get(real, ()), *names)
    return CodeFiles(f"{module}:{attribute}", folders, {name: v for name, v in versions.items() if v}, roots)


def _importable_as(file: Path) -> tuple[Path, str]:
    """The import root and module name under which the file's relative imports work."""
    if not file.is_file():
        raise ModelError(f"{file} does not exist", "Check the path in the zoo.")
    if "." in file.stem:
        raise ModelError(f"Python cannot import {file}, since its name holds a dot", "Rename the file.")
    root, names = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    return root, ".".join(names)


class _Scan:
    def __init__(self, roots: list[Path]) -> None:
        self.files: dict[Path, set[Path]] = {root: set() for root in roots}
        self.installed: set[str] = set()
        self._seen: set[str] = set()

    def follow(self, first: str) -> None:
        waiting = [first]
        while waiting:
            module = waiting.pop()
            if not module or module in self._seen:
                continue
            self._seen.add(module)
            waiting.append(module.rpartition(".")[0])
            root = self._root_of(module.partition(".")[0])
            if root and (file := _module_file(root, module)):
                self.files[root].add(file)
                waiting += _imports(file, root)

    def _root_of(self, top_level: str) -> Path | None:
        if root := next((root for root in self.files if _module_file(root, top_level)), None):
            return root
        if top_level in sys.stdlib_module_names or top_level in (OWN_PACKAGE, "__main__"):
            return None
        place = next(iter(places_of(top_level)), None)
        if place and is_installed(place):
            self.installed.add(top_level)
            return None
        if place:  # an editable install or PYTHONPATH counts as local: it changes without a new version
            self.files.setdefault(place.parent, set())
            return place.parent
        # A folder with no __init__.py is a package only if nothing else has its name.
        return next((root for root in self.files if (root / top_level).is_dir()), None)


def _module_file(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next(
        (file for file in (path / "__init__.py", path.with_name(f"{path.name}.py")) if file.is_file()), None
    )


def _imports(file: Path, root: Path) -> Iterator[str]:
    """Every module that the file may import, in any branch or function."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError) as error:
        raise ModelError(
            f"{file}:{getattr(error, 'lineno', 1)}: {error.args[0]}", "Correct the code."
        ) from None
    package = file.relative_to(root).parent.parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            base = [*parents, *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = (argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant))
            yield from (name for name in names if isinstance(name, str) and not name.startswith("."))


def _listing(root: Path, files: set[Path]) -> Fetch:
    store = open_store(root)
    entries = (store.stat(file.relative_to(root).as_posix()) for file in sorted(files))
    return Fetch(str(root), tuple(entry for entry in entries if entry), copy_local_files=True)


@cache
def _providers(top_level: str) -> list[str]:
    # Asking every distribution what it provides takes about a second, so try the module's own name first.
    return [top_level] if installed_version(top_level) else sorted(_distributions().get(top_level, []))
