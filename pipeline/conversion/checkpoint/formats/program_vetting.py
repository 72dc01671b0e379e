"""Checking that a torch.export archive holds only a graph and tensors.

torch.export.load unpickles parts of an archive without restriction, evaluates its size expressions as Python,
and pastes its names into generated code. So each of these must be of a known, harmless form.
"""

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pipeline.conversion.checkpoint.locating import MAX_JSON_BYTES, TRUST_PICKLE, UPLOAD_AGAIN
from pipeline.core.errors import ModelError

_PLAIN_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*|data/(weights/weight|constants/tensor)_\d+"
)
_JSON_MEMBER = re.compile(
    r"models/model\.json|data/(weights|constants)/model_(weights|constants)_config\.json"
)
_SAMPLE_INPUTS = "data/sample_inputs/model.pt"

_OPERATOR = re.compile(
    r"torch\.ops\.aten\.(?!from_file|save|_print)\w+\.\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|_operator\.(add|sub|mul|floordiv|truediv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|getitem)"
    r"|torch\.sym_[a-z]+|math\.(trunc|floor|ceil|sqrt)"
)
_NAME = re.compile(r"[\w.@-]*")
_SIZE_FUNCTION = re.compile(
    r"Symbol|Integer|Float|Rational|Add|Mul|Pow|Max|Min|Mod|PythonMod|And|Or|Not|Equality|Unequality"
    r"|(Strict)?(Less|Greater)Than|(Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(Floor|Ceil|Trunc|Round)ToInt"
    r"|ToFloat|PowByNatural|FloatPow|true|false|oo|L|math|min|max|abs|int|float|round"
)
_SIZE_METHODS = frozenset({"size", "stride", "storage_offset", "floor", "ceil", "trunc", "sqrt"})
_ARITHMETIC = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Subscript, ast.Load, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
# Free text that is stored and shown, but never run.
_NOTES = frozenset({"stack_trace", "nn_module_stack", "torch_fn", "custom", "from_node", "torch_version"})
_TEXT_ARGUMENT = re.compile(r"[^'\"\\\n]*")
_IMPORTS = ("default_factory_module", "__enum__")


def refuse_code(file: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            problem = next(_problems(archive), None)
    except (ValueError, RecursionError, zipfile.BadZipFile) as error:
        raise ModelError(f"{file} is damaged ({error})", UPLOAD_AGAIN) from error
    if problem:
        raise ModelError(f"{file} holds {problem[:200]}, and loading that could run any code", TRUST_PICKLE)


def _problems(archive: zipfile.ZipFile) -> Iterator[str]:
    for member in archive.infolist():
        name = member.filename.partition("/")[2]
        if _JSON_MEMBER.fullmatch(name) and member.file_size <= MAX_JSON_BYTES:
            yield from _in_json("", json.loads(archive.read(member)))
        elif name == _SAMPLE_INPUTS:
            try:
                if member.file_size:
                    torch.load(io.BytesIO(archive.read(member)), map_location="cpu", weights_only=True)
            except Exception:
                yield "pickled objects among its example inputs"
        elif not _PLAIN_MEMBER.fullmatch(name):
            yield member.filename


def _in_json(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            if not _NAME.fullmatch(name):
                yield f"the name {name}"
            yield from _in_json(name, item)
    elif isinstance(value, list):
        for item in value:
            yield from _in_json(key, item)
    elif key == "use_pickle" and value:
        yield "a pickled weight"
    elif isinstance(value, str) and not _is_harmless(key, value):
        yield f"the {key} {value}"


def _is_harmless(key: str, text: str) -> bool:
    if key in _NOTES:
        return True
    if key in ("target", "as_operator"):
        return bool(_OPERATOR.fullmatch(text))
    if key in ("expr_str", "guards_code"):
        return _is_arithmetic(text)
    if key in ("in_spec", "out_spec"):
        return _is_plain_nesting(json.loads(text))
    if key == "path_name":
        return bool(re.fullmatch(r"(weight|tensor)_\d+", text))
    return bool((_TEXT_ARGUMENT if key in ("as_string", "as_strings") else _NAME).fullmatch(text))


def _is_plain_nesting(spec: Any) -> bool:
    """How inputs and outputs nest is JSON with more JSON in its strings, and may name modules to import."""
    if isinstance(spec, dict):
        return not spec.keys() & _IMPORTS and all(map(_is_plain_nesting, spec.values()))
    if isinstance(spec, list):
        return all(map(_is_plain_nesting, spec))
    if isinstance(spec, str) and not _NAME.fullmatch(spec):
        return spec.startswith(("[", "{")) and _is_plain_nesting(json.loads(spec))
    return True


def _is_arithmetic(text: str) -> bool:
    try:
        return "\n" not in text and all(map(_is_arithmetic_node, ast.walk(ast.parse(text, mode="eval"))))
    except SyntaxError:
        return False


def _is_arithmetic_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(_SIZE_FUNCTION.fullmatch(node.id))
    if isinstance(node, ast.Attribute):
        return node.attr in _SIZE_METHODS
    if isinstance(node, ast.Constant):  # sympy evaluates strings too
        return not isinstance(node.value, str | bytes) or bool(
            re.fullmatch(r"\w+|[-+.\de]+", str(node.value))
        )
    if isinstance(node, ast.BinOp | ast.Subscript):  # no building of strings
        operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.value,)
        return not any(isinstance(o, ast.Constant) and isinstance(o.value, str) for o in operands)
    return isinstance(node, _ARITHMETIC)
