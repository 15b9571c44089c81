"""The parts of pools that were garbage collected, until their connections are closed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gevent import get_hub

from greenpool.core.hubs import has_ended, post
from greenpool.forking import on_fork

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool


class Orphans:
    """Holds each part for its own hub to close, or for any other once that one has ended."""

    def __init__(self) -> None:
        self._parts: dict[LocalPool[Any], bool] = {}

    def add(self, local: LocalPool[Any]) -> None:
        """Called by a finalizer, so on any thread and in the middle of anything."""
        local.expire_all("pool collected")
        self._parts[local] = True
        post(local.hub, self.tend)

    def tend(self) -> None:
        """Begin closing what this hub may close."""
        on_fork(self, Orphans._inherit)  # not at import, which starts nothing
        for local in self._parts.copy():
            if local.hub is get_hub() and self._parts.pop(local, False):
                local.housekeeper.make_round()
            elif has_ended(local.hub) and self._parts.pop(local, False):
                local.commons.spawn(local.neighbours.bury, local)

    def _inherit(self) -> None:
        while self._parts:
            local, _ = self._parts.popitem()
            local.commons.inherit()
            local.inherit()


orphans = Orphans()
