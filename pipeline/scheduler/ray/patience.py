"""When to stop waiting for a worker. The wait is counted for each need, not for each stage."""

import time

from pipeline.scheduler.ray.nodes import Need

_CPU_WAIT_S = 1800.0
_START_S = 120.0  # the least that a worker gets to start on a node that suits it
_MAX_FAILED_ROUNDS = 3
_ROUND_S = 10.0  # the workers that one lost node takes with it count once


class Patience:
    def __init__(self, *, can_grow: bool) -> None:
        self._can_grow = can_grow
        self._starved_since: dict[tuple[Need, bool], float] = {}  # apart for whether a node suits it
        self._failed_rounds: dict[Need, list[tuple[float, str]]] = {}

    def renew(self, need: Need) -> None:
        for has_nodes in (False, True):
            self._starved_since.pop((need, has_nodes), None)
        self._failed_rounds.pop(need, None)

    def start_failed(self, need: Need, cause: str) -> None:
        rounds = self._failed_rounds.setdefault(need, [])
        if not rounds or time.monotonic() - rounds[-1][0] > _ROUND_S:
            rounds.append((time.monotonic(), cause))

    def reason_to_give_up(self, need: Need, *, has_nodes: bool) -> str | None:
        """For a need that no worker is serving.

        Missing hardware stays given up on until it is renewed, so that later stages do not each wait again.
        """
        if len(rounds := self._failed_rounds.get(need, [])) >= _MAX_FAILED_ROUNDS:
            self.renew(need)
            return f"Workers with {need} die as they start: {rounds[-1][1]}"
        wait = (need.pin.wait if need.pin else _CPU_WAIT_S) if self._can_grow else 0.0
        wait = max(wait, _START_S) if has_nodes else wait
        if time.monotonic() - self._starved_since.setdefault((need, has_nodes), time.monotonic()) < wait:
            return None
        if has_nodes:
            self.renew(need)
            return f"No node with {need} became free in {wait:g} s"
        return f"No node with {need} is in the cluster" + (f" after {wait:g} s" if wait else "")
