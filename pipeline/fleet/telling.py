"""Seeing to it that a run's notification goes out, however the run ends."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.errors import FleetError
from pipeline.reports.notify import notify
from pipeline.reports.rows import RunReport
from pipeline.zoo.recipients import read_recipients
from pipeline.zoo.schema import Zoo

_WAIT_FOR_THE_REPORT_S = 1.5  # `ray job stop` kills the driver 3 s after it asks


@contextmanager
def telling_of_failure(zoo: Zoo | str | os.PathLike[str]) -> Iterator[None]:
    started_at = time.time()
    try:
        yield
    except Exception as error:
        # Only our own messages are known to hold no secret.
        unexpected = f"An unexpected {type(error).__name__}. The run's log has the traceback."
        cause = str(error) if isinstance(error, FleetError) else unexpected
        if isinstance(zoo, Zoo):
            path, recipients = zoo.path, (zoo.notify, zoo.buckets)
        else:
            path, recipients = os.path.abspath(zoo), read_recipients(zoo)  # noqa: PTH100 (it follows no link)
        notify(RunReport("", started_at, time.time(), zoo=path), *recipients, error=cause)
        raise


class Summary:
    """The notification of a run that has a report. It is sent once."""

    def __init__(self, report: RunReport, zoo: Zoo) -> None:
        self._report, self._zoo = report, zoo
        self._sending, self._is_sent = threading.Lock(), False
        self._may_linger = True

    def send(self) -> None:
        with self._sending:
            if not self._is_sent:
                self._is_sent = True
                notify(self._report, self._zoo.notify, self._zoo.buckets, may_linger=self._may_linger)

    def send_soon(self) -> None:
        """Even if the report is still being saved by then."""
        self._may_linger = False
        timer = threading.Timer(_WAIT_FOR_THE_REPORT_S, self.send)
        timer.daemon = True
        timer.start()
