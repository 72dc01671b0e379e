"""Whose code is behind a read, judging by the call stack."""

import inspect
import sys
import sysconfig
from collections.abc import Container
from types import CodeType
from typing import NamedTuple

from pipeline.core.installed import is_installed

OWN_PACKAGE = __name__.partition(".")[0]
# What stages themselves run on. These count by their versions, and what they read for themselves does not.
LIBRARIES = frozenset(
    {
        *(OWN_PACKAGE, "PIL", "boto3", "botocore", "huggingface_hub", "numpy", "onnx", "onnx_ir"),
        *("onnxruntime", "onnxscript", "pyarrow", "ray", "safetensors", "sympy", "timm", "tokenizers"),
        *("torch", "tqdm", "transformers"),
    }
)
# What these read is about Python and the machine: source lines, free names, the system's description.
_INCIDENTAL = frozenset(
    {
        *("ctypes.util", "gettext", "importlib.metadata", "inspect", "linecache", "mimetypes", "platform"),
        *("sysconfig", "tempfile", "traceback", "warnings", "zipimport"),
    }
)
STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"

REMOTE_CODE = "transformers_modules"  # where transformers copies a model's own code, which is in the key


class Caller(NamedTuple):
    is_users: bool  # the user's code, or a package that it imported, is somewhere on the stack
    package: str | None  # the innermost such package
    importing: bool = False  # whether such a package is being imported


USER = Caller(True, None)


def find_caller(packages: Container[str], *, of_import: bool = False, direct: bool = False) -> Caller | None:
    """None for a read that is part of importing a library, or of Python's own housekeeping.

    With `direct`, also for one that a library makes, even at the user's request.
    """
    frame = inspect.currentframe()
    in_library, package = False, None
    while frame := frame and frame.f_back:
        module, code = frame.f_globals.get("__name__") or "", frame.f_code
        top = module.partition(".")[0]
        if module.startswith(__package__) or _is_standard(code.co_filename):
            is_import = "importlib._bootstrap" in code.co_filename and not of_import
            if (is_import or module in _INCIDENTAL) and not package:
                return None
        elif is_users_code(top, code.co_filename) or (of_import and _imports_for_remote_code(module, code)):
            return Caller(True, package)
        elif top in packages:
            package = package or top
            if code.co_name == "<module>":
                return Caller(True, package, importing=True)
        elif not package:
            if direct:
                return None
            in_library = True
            if top == OWN_PACKAGE:
                break
    # A thread may have been given a function of the standard library to run.
    return Caller(bool(package) or not in_library, package)


def innermost_package() -> str:
    """Whose function made the call that is being heard."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(__package__):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


def is_users_code(top_level: str, file: str) -> bool:
    return top_level not in LIBRARIES and not _is_standard(file) and not is_installed(file)


def is_library(top_level: str) -> bool:
    return top_level in LIBRARIES or top_level in sys.stdlib_module_names or top_level == "__main__"


def _imports_for_remote_code(module: str, code: CodeType) -> bool:
    """transformers imports what a model's own code needs before it runs that code."""
    return module == "transformers.dynamic_module_utils" and code.co_name != "<module>"


def _is_standard(file: str) -> bool:
    return file.startswith("<") or (file.startswith(STANDARD_LIBRARY) and not is_installed(file))
