"""Keys are a stored format, whatever shortcuts are taken to compute them."""

import ast
import hashlib
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pipeline
from pipeline.scheduler.implementation import imports_of
from pipeline.scheduler.stage import Stage

PACKAGE = Path(pipeline.__file__).parent


@dataclass(frozen=True)
class Example(Stage):
    name = "example"
    libraries = ("no-such-distribution",)

    option: Any


def test_each_part_is_the_digest_of_its_json_even_where_python_takes_values_for_equal():
    for option, text in [(1, "1"), (True, "true"), (1.0, "1.0"), (0.0, "0.0"), (-0.0, "-0.0"), ("1", '"1"')]:
        parts = {
            "option": text,
            "convert-fleet's code": '["Example",{}]',
            "library versions": '{"no-such-distribution":null}',
        }
        expected = {name: hashlib.sha256(json.encode()).hexdigest() for name, json in parts.items()}
        assert Example(option).key_parts() == expected


def test_an_edit_to_our_code_changes_the_keys_of_the_stages_that_use_it_and_no_others(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    script = """
from pipeline.conversion.engine import build_stage
from pipeline.conversion.graph.export import export_stage
from pipeline.scheduler import implementation
from pipeline.conversion.precision.search import quantize_stage
for stage in (build_stage.Build, export_stage.Export, quantize_stage.Quantize):
    print(stage.name, implementation.implementation_digest(stage))
"""

    def digests():
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
        return {tuple(line.split()) for line in printed.splitlines()}

    before = digests()
    for files, stages in [
        (["reports/views/html.py", "store/s3.py", "cli/convert.py"], set()),
        (["conversion/precision/quantize/smoothing.py"], {"quantize"}),
        (["conversion/engine/tensorrt/build.py"], {"build"}),
    ]:
        for file in files:
            with (tmp_path / "pipeline" / file).open("a") as source:
                source.write("EDITED = True\n")
        after = digests()
        assert {name for name, _ in after - before} == stages
        before = after

    schema = tmp_path / "pipeline/zoo/schema.py"
    for old, new, changes_keys in [("The precisions to build in", "Which", False), ("= 512", "= 513", True)]:
        assert old in schema.read_text()
        schema.write_text(schema.read_text().replace(old, new))
        assert (digests() != before) == changes_keys


def test_every_import_of_our_own_modules_is_found():
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    for module, file in files.items():
        parsed = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                parsed |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                parsed |= {alias.name for alias in node.names}
        assert imports_of(module) >= parsed & files.keys(), module
