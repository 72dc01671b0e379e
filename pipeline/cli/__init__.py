"""The entry point of `convert-fleet`. It imports next to nothing before it has taken charge of Ctrl-C."""

import signal
import sys
from collections.abc import Sequence

_CANNOT_GO_ON = 2
_INTERRUPTED = 128 + signal.SIGINT


class _CtrlC:
    """Remembers a press: in an import, KeyboardInterrupt may be turned into another error, or swallowed."""

    was_pressed = False

    def __init__(self) -> None:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._press)
            sys.unraisablehook = self._swallowed

    def _press(self, *_: object) -> None:
        self.was_pressed = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the next one does not wait for the cleaning up
        raise KeyboardInterrupt

    def _swallowed(self, lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        sys.__unraisablehook__(lost)


def main(arguments: Sequence[str] | None = None) -> None:
    ctrl_c = _CtrlC()
    try:
        from pipeline.cli.commands import app

        app(arguments, prog_name="convert-fleet")
    except (KeyboardInterrupt, Exception) as error:
        if ctrl_c.was_pressed or isinstance(error, KeyboardInterrupt):
            sys.exit(_INTERRUPTED)
        _explain(error)
        sys.exit(_CANNOT_GO_ON)  # Python's own 1 would read as a verdict on the models


def _explain(error: BaseException) -> None:
    import traceback

    from pipeline.core.errors import FleetError, needs_full_install, out_of_memory

    error = needs_full_install(error) or error
    if isinstance(error, FleetError):
        print(f"error: {error}", file=sys.stderr)
    elif isinstance(error, MemoryError):
        print(f"error: {out_of_memory(error)}", file=sys.stderr)
    else:
        traceback.print_exception(error)
