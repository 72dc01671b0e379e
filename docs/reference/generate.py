"""Writes zoo.md and commands.md, beside this file, from the code. `make docs` runs it."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.conversion.engine.dialects import pass_names
from pipeline.zoo.json_schema import zoo_json_schema

NOTICE = "<!-- `make docs` writes this page from {}. Make your changes there. -->\n\n"
COMMANDS_OPENING = """\
# Commands

```
convert-fleet convert model.onnx      # convert one model, without a zoo
convert-fleet init my-zoo             # write a starter zoo
convert-fleet plan my-zoo/zoo.yaml    # see what a run would do
convert-fleet run my-zoo/zoo.yaml     # convert, check and publish
convert-fleet report my-zoo/out       # see the summary again
convert-fleet verify my-zoo/out       # prove the releases on this machine
```

This page has the same text as `--help`. In a usage line, `{NAME}` is required and `[NAME]` is optional.

## `convert-fleet`
"""
ZOO_OPENING = """\
# The keys of a zoo

```yaml
output: s3://ml/converted
targets:
  ada: {backend: tensorrt-rtx, gpu: sm89}
  cpu: {backend: onnxruntime}
defaults:
  precisions: [fp16, int8]
models:
  - name: resnet18
    source: hf://timm/resnet18.a1_in1k
    data: {calibration: s3://ml/photos/calib/, validation: s3://ml/photos/holdout/}
  - name: ranker-{match}
    source: s3://ml/checkpoints/ranker/*/model.pt
    architecture: {factory: "nets.py:Ranker", args: {width: 256}}
    inputs:
      features: {dtype: float32, shape: [batch, 128]}
    dims:
      batch: {min: 1, opt: 32, max: 256}
    data: {calibration: calib.npz, validation: holdout.npz}
```

This page lists every key. Where a key has keys of its own, its name links to their table.
`convert-fleet check zoo.yaml` finds the mistakes in a zoo, and prints one that has none with its defaults.
For completion in an editor, run `convert-fleet schema > zoo.schema.json` and start the zoo with the line
`# yaml-language-server: $schema=zoo.schema.json`.
"""


def commands_page() -> str:
    command = [
        sys.executable,
        "-m",
        "typer",
        "pipeline.cli.commands",
        "utils",
        "docs",
        "--name",
        "convert-fleet",
    ]
    body = subprocess.check_output(command, text=True).partition("\n")[2]
    body = re.sub(r"(\*\*Options\*\*:\n\n)?\* `--help`.*\n", "", body)  # every command has it
    body = re.sub(r"(?m)^\* `(\w+)`:", r"* [`\1`](#convert-fleet-\1):", body)
    return NOTICE.format("pipeline/cli") + COMMANDS_OPENING + re.sub(r"\n{3,}", "\n\n", body).rstrip() + "\n"


def zoo_page() -> str:
    schema = zoo_json_schema()
    passes = ", ".join(f"`{name}`" for name in pass_names())
    schema["$defs"]["Model"]["properties"]["skip_passes"]["description"] += f" Their names are {passes}."
    lines = _section("Top level", schema, schema["$defs"])
    return NOTICE.format("pipeline/zoo/schema.py") + ZOO_OPENING + "\n".join(lines) + "\n"


def _section(title: str, section: dict[str, Any], unwritten: dict[str, Any]) -> Iterator[str]:
    """Its table, and after it those of the sections that it is the first to link to."""
    yield f"\n## {title}\n"
    if "description" in section:
        yield f"{section['description']}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    linked = []
    for key, about in section.get("anyOf", [section])[0]["properties"].items():
        inner = re.search(r"#/\$defs/(\w+)", json.dumps(about))
        linked += [inner[1]] if inner else []
        name = f"[`{key}`](#{inner[1].lower()})" if inner else f"`{key}`"
        default = f"`{_as_yaml(about['default'])}`" if "default" in about else ""
        meaning = about["description"].replace("|", r"\|")
        yield f"| {name} | {default} | {meaning} |"
    for name in sorted(linked, key=lambda name: name not in ("Target", "Model")):
        if name in unwritten:
            yield from _section(name, unwritten.pop(name), unwritten)


def _as_yaml(value: object) -> str:
    return json.dumps(value).replace('"', "").removesuffix(".0")


PAGES = {"commands.md": commands_page, "zoo.md": zoo_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), encoding="utf-8")
