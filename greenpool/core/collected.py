"""What is left of pools that were garbage collected, until their connections are closed."""

from typing import Any

from greenpool.core.coordinator import Coordinator
from greenpool.core.state import Reason
from greenpool.forking import on_fork
from greenpool.hubs import post


class Collected:
    """Holds each for one of its own hubs to close, or failing that for whichever comes next."""

    def __init__(self) -> None:
        self.pools: list[Coordinator[Any]] = []

    def add(self, coordinator: Coordinator[Any]) -> None:
        """Called by a finalizer, so on any thread and in the middle of anything."""
        on_fork(self, Collected._inherit)  # not at import, which starts nothing
        self.pools.append(coordinator)
        for hub in list(coordinator.schedule.alarms):
            post(hub, self.close)

    def close(self) -> None:
        pools, self.pools = self.pools, []
        for coordinator in pools:
            coordinator.close(Reason.POOL_COLLECTED)

    def _inherit(self) -> None:
        while self.pools:
            self.pools.pop().inherit()


collected = Collected()
