"""A module as one file that holds its own classes too, and a digest that says when to write it anew."""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize

from pipeline.conversion.checkpoint.live.own_files import named_part, with_stand_ins
from pipeline.conversion.checkpoint.module.factory import unwrapped
from pipeline.conversion.checkpoint.module.user_errors import summary
from pipeline.core.errors import UsageError
from pipeline.core.installed import is_installed
from pipeline.scheduler.usercode.callers import OWN_PACKAGE

# What Python adds to a class, some of it only once the class has been pickled.
_BOOKKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
_OF_A_FUNCTION = ("__kwdefaults__", "__annotations__", "__qualname__", "__module__")


def plain_module(source: Any) -> nn.Module:
    """Without torch.compile or DataParallel around it."""
    if not isinstance(source, nn.Module):
        raise UsageError(
            f"`source` is a {type(source).__name__}", "Give a torch.nn.Module, or the path of a checkpoint."
        )
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in source.modules()):
        raise UsageError(
            "The module is TorchScript, or holds some, which cannot be pickled",
            "Give the module as it was before scripting, or the path of what torch.jit.save writes.",
        )
    return unwrapped(source)


def save(module: nn.Module, file: Path) -> None:
    with _own_code_by_value():

        class Pickler(_Pickler):
            names = _names_in(module)

        pickling = SimpleNamespace(__name__=__name__, Pickler=Pickler)  # torch.save wants a module
        torch.save(module, file, pickle_module=pickling, pickle_protocol=pickle.DEFAULT_PROTOCOL)


def digest(module: nn.Module) -> str:
    """Of its weights, attributes and own code. The file's bytes will not do: they differ in every process."""
    _refuse_patched_libraries(module)
    sha256 = hashlib.sha256(f"{sys.implementation.cache_tag} {torch.__version__}".encode())
    with _own_code_by_value():
        digester = _Digester(SimpleNamespace(write=sha256.update))
        digester.names = _names_in(module)
        digester.dump(module)
    return sha256.hexdigest()


class _Pickler(cloudpickle.Pickler):
    names: frozenset[str] = frozenset()  # of the variables to copy from a file that is used as a whole

    def variables_of(self, file: ModuleType) -> dict[str, Any]:
        return with_stand_ins(file, named_part(file, self.names))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is ModuleType and value.__name__ in cloudpickle.list_registry_pickle_by_value():
            return ModuleType, (value.__name__,), self.variables_of(value)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            # It refuses to be pickled because its class is made on the fly, which is no obstacle here.
            return object.__new__, (type(value),), vars(value)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and reduced is not NotImplemented and (home := _library_of(value)):
            # A library's closure, such as a hook. cloudpickle would copy the globals that it shares.
            parts = value.__code__, _GlobalsOf(home), value.__name__, value.__defaults__, value.__closure__
            return FunctionType, parts, (vars(value), {name: getattr(value, name) for name in _OF_A_FUNCTION})
        return reduced


class _NameFinder(_Pickler):
    """Notes every string, and so every name that pickled code uses or that an attribute holds."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(SimpleNamespace(write=lambda _: None))
        self.names, self.found = names, set(names)

    def variables_of(self, file: ModuleType) -> dict[str, Any]:
        return named_part(file, self.names)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            self.found.add(value)
        return "tensor" if isinstance(value, torch.Tensor) else None


def _names_in(module: nn.Module, names: frozenset[str] = frozenset()) -> frozenset[str]:
    """A function that is copied because it is named may name more."""
    finder = _NameFinder(names)
    finder.dump(module)
    return names if finder.found == names else _names_in(module, frozenset(finder.found))


@dataclass
class _GlobalsOf:
    library: ModuleType

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.library,)


def _library_of(function: FunctionType) -> ModuleType | None:
    name, file = (str(function.__globals__.get(key)) for key in ("__name__", "__file__"))
    home = sys.modules.get(name) if name != "__main__" and is_installed(file) else None
    return home if home and vars(home) is function.__globals__ else None


class _Digester(_Pickler):
    """Leaves out what is random, or says only where the code stood. Nothing ever loads what it writes."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # whether two equal ones are one object is chance
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset) and all(type(item) is str for item in value):
            return sorted(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, nn.Parameter):  # its own pickle holds an address
            kind = f"{type(value)} {value.dtype} {value.layout} {value.shape}"
            return str, (kind, _content(value.detach().cpu())), vars(value)
        if isinstance(value, CodeType):
            return self.dispatch_table[CodeType](value.replace(co_filename="", co_firstlineno=1))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            # A class that goes by value, to which cloudpickle gives a random id.
            members = {name: member for name, member in vars(value).items() if name not in _BOOKKEEPING}
            return str, (type(value), value.__qualname__, value.__bases__), members
        return reduced


def _content(tensor: torch.Tensor) -> bytes:
    if tensor.is_quantized:
        return _content(tensor.int_repr()) + _content(tensor.dequantize())
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return _content(sparse.indices()) + _content(sparse.values())
    flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(flat.view(torch.uint8).numpy()).digest()


@contextmanager
def _own_code_by_value() -> Iterator[None]:
    """A worker could not import the caller's files, and they may have been edited since the caller did."""
    registered = cloudpickle.list_registry_pickle_by_value()
    own = [module for name, module in _own_modules().items() if name not in registered]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"The module cannot be pickled: {summary(error)}",
            "Remove what it holds of locks, open files and the like, or save it and give the file's path.",
        ) from error
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _own_modules() -> dict[str, ModuleType]:
    def is_own(name: str, module: ModuleType) -> bool:
        file, package = str(vars(module).get("__file__")), name.partition(".")[0]
        is_source = file.endswith(".py") and os.path.isabs(file) and module.__name__ == name  # noqa: PTH117
        return is_source and not (is_installed(file) or package in (*sys.stdlib_module_names, OWN_PACKAGE))

    modules = sys.modules.copy().items()
    return {name: each for name, each in modules if type(each) is ModuleType and is_own(name, each)}


def _refuse_patched_libraries(module: nn.Module) -> None:
    """A worker has the library as it is installed, so it would convert and check another model."""
    own = {"__main__", *_own_modules()}
    classes = {base for layer in module.modules() for base in type(layer).__mro__}
    installed = [each for each in classes if each.__module__ not in own]
    libraries = [sys.modules.get(each.__module__, torch) for each in installed]
    for holder in {*installed, *libraries, torch, torch.Tensor, nn.functional}:
        for name, member in vars(holder).items():
            if type(member) is FunctionType and member.__globals__.get("__name__") in own:
                raise UsageError(
                    f"Your code has replaced {holder.__name__}.{name}, and that is not saved with the module",
                    "Use a subclass, or save the weights and patch the library in an `architecture` factory.",
                )
