import pytest

from pipeline.core.errors import ModelError
from pipeline.scheduler.inputs.code_files import find_code
from tests.support.usercode import imported


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names(found):
    return sorted(entry.path for folder in found.folders for entry in folder.files)


def test_local_imports_are_followed_and_installed_ones_give_their_version(tmp_path):
    files = {
        "nets.py": "import json, numpy\nfrom blocks.conv import Block\ndef late():\n    import lazy",
        "blocks/__init__.py": "",
        "blocks/conv.py": "from . import norm\nfrom .deep.act import f\nimportlib.import_module('named')",
        "blocks/norm.py": "import PIL, not_installed_anywhere",
        "blocks/deep/act.py": "from ..conv import Block",
        "lazy.py": "",
        "named.py": "",
    }
    write(tmp_path, {**files, "unused.py": "", "blocks/unused.py": ""})
    found = find_code(f"{tmp_path}/nets.py:Net", tmp_path)
    assert found.entry == "nets:Net" and names(found) == sorted(files)
    assert set(found.packages) == {"numpy", "pillow"}


def test_a_file_in_a_package_keeps_its_relative_imports(tmp_path, stages):
    write(
        tmp_path, {"pkg/__init__.py": "", "pkg/a.py": "from .b import make", "pkg/b.py": "make = lambda: 7"}
    )
    for reference in (f"{tmp_path}/pkg/a.py:make", "pkg.a:make"):
        code = stages.recipe(lambda steps, reference=reference: steps.code(reference, {}))
        with imported(stages.folder(code.files), code.entry) as make:
            assert make() == 7


def test_one_models_modules_are_not_the_next_ones(tmp_path):
    for value in (1, 2):
        write(
            tmp_path / str(value),
            {"nets.py": "from helper import make", "helper.py": f"make = lambda: {value}"},
        )
        with imported(tmp_path / str(value), "nets:make") as make:
            assert make() == value


def test_a_syntax_error_names_its_line(tmp_path):
    write(tmp_path, {"nets.py": "import broken", "broken.py": "\n\ndef ("})
    with pytest.raises(ModelError, match=r"broken\.py:3"):
        find_code(f"{tmp_path}/nets.py:Net", tmp_path)
