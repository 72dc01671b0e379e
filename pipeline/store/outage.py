"""How long to wait for a server. All requests to it share one wait, so they give up together."""

import logging
import random
import re
import ssl
import threading
import time
from collections.abc import Iterator

from pipeline.core.errors import StoreError

log = logging.getLogger(__name__)

PATIENCE_S = 90.0
QUIET_S = 10.0  # for how long after giving up nothing is sent, since a frozen server makes each try slow
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LASTING_TLS_FAULT = re.compile("CERTIFICATE|UNKNOWN_CA|PROTOCOL|WRONG_VERSION|HANDSHAKE_FAILURE")


class Outage:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._began: float | None = None
        self._last_failure = 0.0
        self._cause: str | None = None

    @property
    def verdict(self) -> StoreError | None:
        """Once the server is given up on, and until it answers."""
        cause = self._cause
        return StoreError(cause, "Check the endpoint and the network, and run again.") if cause else None

    def refuse_if_just_given_up(self) -> None:
        if (verdict := self.verdict) and time.monotonic() - self._last_failure < QUIET_S:
            raise verdict

    def end(self) -> None:
        with self._lock:
            self._began = self._cause = None

    def pause_after(self, fault: str, failing_since: float) -> float:
        """The seconds to wait before a request is sent again. Raises when it has been long enough."""
        now = time.monotonic()
        with self._lock:
            if self._began is None or failing_since - self._last_failure > PATIENCE_S:
                self._began, self._cause = now, None
            elif self._last_failure - self._began < 1 <= now - self._began:
                log.warning("%s: %s; trying again for %.0f s", self._name, fault, PATIENCE_S)
            self._last_failure = now
            if now - self._began >= PATIENCE_S and not self._cause:
                self._cause = f"{self._name} could not be reached for {PATIENCE_S:.0f} s ({fault})"
        if verdict := self.verdict:
            raise verdict
        if now - failing_since >= PATIENCE_S:
            cause = f"{self._name} answers other requests, but failed one for {PATIENCE_S:.0f} s ({fault})"
            raise StoreError(cause, "Run again.")
        return min(0.1 + now - failing_since, 5) * random.uniform(0.5, 1)


_outages: dict[tuple[str, str | None], Outage] = {}


def outage_of(name: str, endpoint: str | None) -> Outage:
    return _outages.setdefault((name, endpoint), Outage(name))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def tls_refusal(error: BaseException) -> str | None:
    """Why TLS cannot work with this server, as opposed to one connection having broken."""
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted ({getattr(cause, 'verify_message', cause)})"
        if isinstance(cause, ssl.SSLError) and _LASTING_TLS_FAULT.search(getattr(cause, "reason", "") or ""):
            return f"no TLS connection can be made ({cause.reason})"
    return None
