"""The errors a user is meant to read. Each says what went wrong and what to do about it."""

import importlib
from types import ModuleType

from pipeline.core.installed import FULL_PACKAGE, LIGHT_PACKAGE, is_light_install


class FleetError(Exception):
    """A failure with a known cause. It is shown without a traceback."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        if not self.remedy:
            return self.cause
        return f"{self.cause.rstrip('.')}. {self.remedy}"


class UsageError(FleetError):
    """A bad zoo, flag or output: nothing was started."""


class ZooError(UsageError):
    """The zoo cannot be used. The message has a `file:line: cause. remedy` line for each problem."""


class StoreError(FleetError):
    """A folder, bucket or hub repository could not be read or written."""


class NotFoundError(StoreError):
    """The file does not exist."""


class ModelError(FleetError):
    """One model cannot be converted; the others go on."""


class SampleError(ModelError):
    """What is wrong with one sample, raised where it is not known which sample that is."""

    def at(self, where: str) -> ModelError:
        return ModelError(f"{where}: {self.cause}", self.remedy)


class UnschedulableError(FleetError):
    """The hardware that a target needs is not there."""


class StaleInputError(FleetError):
    """A stage's input is missing, corrupt or out of date, so the stage that made it has to run again."""

    def __init__(self, cause: str, remedy: str = "", *, digest: str = "") -> None:
        super().__init__(cause, remedy)
        self.digest = digest


def out_of_memory(error: MemoryError) -> FleetError:
    detail = f": {error}" if str(error) else ""
    return FleetError(
        f"The memory ran out{detail}",
        "Lower `max` in the model's `dims`, take fewer `samples`, or use a machine with more memory.",
    )


def needs_full_install(error: BaseException) -> FleetError | None:
    """What to say if this error comes of using the serving package for more than it is for."""
    if not (isinstance(error, ModuleNotFoundError) and is_light_install()):
        return None
    return FleetError(
        f"This needs {error.name}, and {LIGHT_PACKAGE} has only what loads and verifies releases",
        f"Install {FULL_PACKAGE} in its place: in a checkout, pip uninstall {LIGHT_PACKAGE} && pip install .",
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package, folder = (LIGHT_PACKAGE, "./serve") if is_light_install() else (FULL_PACKAGE, ".")
        raise FleetError(
            f"{purpose} needs the '{extra}' extra, and {error.name} is not installed",
            f"Install {package}[{extra}]: in a checkout, pip install '{folder}[{extra}]'.",
        ) from error
