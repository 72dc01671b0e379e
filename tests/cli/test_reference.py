import re
from pathlib import Path

import pytest

import pipeline
from docs.reference.generate import PAGES
from pipeline.cli.commands import app

REFERENCE = Path(__file__).parents[2] / "docs/reference"


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    written = (REFERENCE / name).read_text(encoding="utf-8")
    assert written == PAGES[name](), f"docs/reference/{name} is out of date. Run `make docs`."


def test_every_command_gives_an_example_and_its_exit_codes():
    for command in app.registered_commands:
        name, text = command.callback.__name__, command.callback.__doc__
        assert f"`convert-fleet {name}" in text and "Exits with 0" in text, name


def test_the_zoo_that_opens_its_page_is_valid(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (REFERENCE / "zoo.md").read_text(), re.DOTALL)[1]
    (tmp_path / "zoo.yaml").write_text(example)
    assert len(pipeline.load_zoo(tmp_path / "zoo.yaml").models) == 2


def test_the_python_page_has_a_heading_for_every_public_name():
    headings = " ".join(re.findall(r"(?m)^#+ .*", (REFERENCE / "python.md").read_text()))
    assert [name for name in pipeline.__all__ if f"`{name}`" not in headings] == []


def test_the_example_that_opens_the_python_page_runs_on_the_starter_zoo(tmp_path, monkeypatch, in_process):
    monkeypatch.chdir(tmp_path)
    app(["init", "my-zoo"], standalone_mode=False)
    example = re.search(r"```python\n(.*?)```", (REFERENCE / "python.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert names["report"].ok and names["table"].num_rows == 2 and names["scores"].shape == (4, 16)
