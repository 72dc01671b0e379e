from textwrap import dedent

import pytest

from pipeline.api import load_zoo
from pipeline.core.errors import ZooError

HEAD = "output: out\ntargets:\n  cpu: {backend: onnxruntime}\n"


def write_zoo(folder, text, name="zoo.yaml"):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(dedent(text).lstrip("\n"))
    return file


def zoo_text(*model_lines, head=HEAD):
    """One model named m. With the default head, the first of `model_lines` is line 7."""
    return f"{head}models:\n  - name: m\n    source: m.pt\n" + "".join(
        f"    {line}\n" for line in model_lines
    )


def load_model(folder, *model_lines, head=HEAD):
    return load_zoo(write_zoo(folder, zoo_text(*model_lines, head=head))).models[0]


def problems_of(folder, text):
    """The error's lines, with paths relative to the folder."""
    with pytest.raises(ZooError) as raised:
        load_zoo(write_zoo(folder, text))
    return str(raised.value).replace(f"{folder}/", "").splitlines()


def printed_zoo(output):
    """The one that `convert` printed, after whatever stages in this process did."""
    return output[output.index("# This zoo") :].partition("\n\n")[0]
