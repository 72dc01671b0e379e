"""The command that converts one model without a zoo."""

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.parameters import AcceptBreaking, Address, Force, argument, flag, option
from pipeline.core.errors import UsageError

if TYPE_CHECKING:
    from pipeline.zoo.one_model.request import Setting

_Texts = list[str] | None


def convert(
    source: Annotated[
        str, argument("SOURCE", "A checkpoint, model folder or ONNX file: a path, s3:// or hf://owner/name.")
    ],
    target: Annotated[
        _Texts, option("NAME", "cpu, which is the default, vulkan, or a GPU such as L4 or sm89.")
    ] = None,
    precision: Annotated[
        _Texts, option("NAME", "fp32, which is the default, fp16, bf16, int8, fp8 or int4.")
    ] = None,
    data: Annotated[
        str | None,
        option("PATH", "Real samples, or file.py:function. Some calibrate, and the others validate."),
    ] = None,
    output: Annotated[str, option("DIR", "The folder or s3:// prefix that gets the results.")] = "out",
    name: Annotated[
        str | None, option("TEXT", "The model's name in the output. By default it follows from SOURCE.")
    ] = None,
    validation_data: Annotated[str | None, option("PATH", "Other samples to validate on.")] = None,
    columns: Annotated[_Texts, option("NAME", "The columns of the data to read.")] = None,
    labels: Annotated[
        str | None, option("WHERE", "The right answers: a column or array of the data, a file, or folders.")
    ] = None,
    metric: Annotated[str | None, option("NAME", "The score on the labels. By default accuracy.")] = None,
    max_drop: Annotated[
        float | None, option("NUMBER", "How much of PyTorch's score a variant may lose, such as 0.01.")
    ] = None,
    architecture: Annotated[
        str | None, option("FILE.py:NAME", "The class or function that makes the module for a state dict.")
    ] = None,
    arg: Annotated[_Texts, option("NAME=VALUE", "An argument of --architecture, such as width=32.")] = None,
    inputs: Annotated[
        _Texts,
        typer.Option(
            "--input",
            metavar="NAME=SHAPE",
            help="An input, such as image=batch,3,224,224 or ids=int64:batch,tokens.",
        ),
    ] = None,
    dim: Annotated[
        _Texts, option("NAME=SIZES", "The min, opt and max of a named axis, such as batch=1,8,32.")
    ] = None,
    keys: Annotated[
        _Texts,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Any other key of a zoo's model, with its value in YAML, such as task=generate.",
        ),
    ] = None,
    backend: Annotated[
        str | None,
        option(
            "NAME", "For a GPU: tensorrt or tensorrt-rtx. By default the first of them that is installed."
        ),
    ] = None,
    trust_pickle: Annotated[bool, flag("--trust-pickle", "Let a pickled checkpoint run its code.")] = False,
    trust_remote_code: Annotated[bool, flag("--trust-remote-code", "Let a hub model run its code.")] = False,
    address: Address = None,
    force: Force = False,
    accept_breaking: AcceptBreaking = False,
    dry_run: Annotated[bool, flag("--dry-run", "Only print the zoo.")] = False,
) -> None:
    """Convert one model, without a zoo file.

    It checks and publishes as `run` does, and prints the zoo that does the same. --target, --precision and
    --columns take several values with commas between, and each flag with a = can be given several times.
    Example: `convert-fleet convert hf://timm/resnet18.a1_in1k --precision int8 --data photos/`

    Exits with 0 if every variant passed, with 1 if some did not or it was interrupted, and with 2 if it
    could not start or go on.
    """
    from pipeline.fleet.one_model.run import checked_zoo, convert_one, reworded
    from pipeline.zoo.one_model.request import Request, name_of, settings_of
    from pipeline.zoo.one_model.rewording import in_flags

    with reworded(in_flags):
        settings = [
            *([(("architecture", "factory"), architecture)] if architecture is not None else []),
            *_assignments("--arg", arg, ("architecture", "args")),
            *_assignments("--input", [*map(_input_in_yaml, inputs or ())], ("inputs",)),
            *_assignments("--dim", [*map(_dim_in_yaml, dim or ())], ("dims",)),
            *settings_of(
                trust_pickle=trust_pickle or None,
                trust_remote_code=trust_remote_code or None,
                data=data,
                validation_data=validation_data,
                columns=_words(columns),
                labels=labels,
                metric=metric,
                max_drop=max_drop,
                precision=_words(precision),
            ),
            *_assignments("--set", keys, ()),
        ]
        request = Request(
            source=source,
            name=name_of(source) if name is None else name,
            output=output,
            targets=_words(target) or ["cpu"],
            backend=backend,
            settings=settings,
        )
        if dry_run:
            print(checked_zoo(request, {}), end="")
            return
        report = convert_one(
            request, {}, in_flags, address=address, force=force, accept_breaking=accept_breaking
        )
    if report.interrupted:  # a normal exit would wait for threads that are still retrying a request
        os._exit(report.exit_code)
    raise typer.Exit(report.exit_code)


def _words(given: _Texts) -> _Texts:
    return [word.strip() for text in given for word in text.split(",")] if given else None


def _assignments(flag_name: str, given: _Texts, section: tuple[str, ...]) -> Iterator["Setting"]:
    """Dots in a key reach into the model's sections. In a name within one, they are part of the name."""
    from pipeline.zoo.one_model.yaml_text import Typed

    for text in given or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise UsageError(f"{flag_name} takes a name and a value", f"Write {flag_name} NAME=VALUE.")
        try:
            yield (*section, name) if section else tuple(name.split(".")), Typed.read(value)
        except ValueError:
            raise UsageError(
                f"The value of {flag_name} {name} is not valid YAML",
                f"Check its brackets, or quote it as text: {flag_name} \"{name}='...'\".",
            ) from None


def _input_in_yaml(text: str) -> str:
    if short := re.fullmatch(r"([^=]+)=(?:\s*([\w.]+):)?\s*[\[(]?([\w\s,+-]+)[\])]?\s*", text):
        name, dtype, shape = short.groups()
        return f"{name}={{dtype: {dtype}, shape: [{shape}]}}" if dtype else f"{name}=[{shape}]"
    return text


def _dim_in_yaml(text: str) -> str:
    return re.sub(r"=([\d\s]+,[\d\s,]+)$", r"=[\1]", text)
