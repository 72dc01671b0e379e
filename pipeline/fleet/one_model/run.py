"""One model's conversion, as a run of the zoo that it prints."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath

from pipeline.conversion.engine.dialects import pass_names
from pipeline.core.errors import UsageError, ZooError
from pipeline.fleet.one_model import own_folder
from pipeline.fleet.run import run_zoo
from pipeline.reports.rows import RunReport
from pipeline.reports.running import first_use_of_the_output
from pipeline.reports.views.summary import print_summary
from pipeline.reports.views.terminal import line, show
from pipeline.store import is_local, open_store
from pipeline.zoo.one_model.request import Request, zoo_file
from pipeline.zoo.reader import read_text
from pipeline.zoo.safe_output import require_safe_output
from pipeline.zoo.schema import Factory, Zoo

Reword = Callable[[str], str]


def convert_one(
    request: Request,
    files: own_folder.Files,
    reword: Reword,
    *,
    address: str | None,
    force: bool,
    accept_breaking: bool,
) -> RunReport:
    """`files` are those that the request names in the model's own folder."""
    text, name = checked_zoo(request, files), request.name
    store = open_store(_read(text).output)
    with first_use_of_the_output():
        own_folder.claim(store, name)
        own_folder.add(store, name, files)
    zoo = _read(text)  # only now does it not warn that those files are missing
    zoo = zoo.model_copy(update={"warnings": tuple(map(reword, zoo.warnings))})
    # With `only`, the run says nothing of the output's other models. A full one would say they have left.
    report = run_zoo(zoo, address, (name,), force, accept_breaking, reword)
    if report.ok:
        own_folder.remove_replaced(store, name, files)
    heading = "# This zoo does the same. Save it in this folder, and `convert-fleet run` it."
    show([line(heading, "dim"), *map(line, text.splitlines()), line()])
    print_summary(report, zoo.output)
    return report


def checked_zoo(request: Request, files: own_folder.Files) -> str:
    if "*" in request.source:
        raise UsageError(f"{request.source} has a *, and `convert` takes one model", "List several in a zoo.")
    zoo = _read(text := request.as_zoo())
    require_safe_output(zoo)
    model, data = zoo.models[0], zoo.models[0].data
    named = {"source": model.source, "architecture": model.architecture}
    for key, entry in (
        named | {"data.calibration": data.calibration, "data.validation": data.validation}
    ).items():
        path = entry.factory.rpartition(":")[0] if isinstance(entry, Factory) else entry or ""
        is_ours = PurePath(path).name in files
        if is_local(path) and path.startswith("/") and not is_ours and not os.path.exists(path):  # noqa: PTH110
            hint = " A model on the hub is written hf://owner/name." * (key == "source")
            raise UsageError(f"{path} does not exist", f"Correct `{key}`.{hint}")
    return text


@contextmanager
def reworded(reword: Reword) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(reword(error.cause), reword(error.remedy)) from error.__cause__


def _read(text: str) -> Zoo:
    try:
        return read_text(text, zoo_file(), pass_names)
    except ZooError as error:
        raise UsageError(re.sub(rf"(?m)^{re.escape(str(zoo_file()))}:\d+: ", "", error.cause)) from None
