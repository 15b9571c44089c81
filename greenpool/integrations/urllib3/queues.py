"""The queue of a urllib3 pool, which holds no connections while greenpool has them."""

from contextlib import suppress
from queue import Empty, Full
from typing import Any

from greenpool.core.uri_pool import URIPool


class QueueView:
    """The queue with a slot missing for each loan. Programs report its size as a metric."""

    def __init__(self, queue: Any, lender: URIPool[Any]) -> None:
        vars(self).update(_queue=queue, _lender=lender)

    def qsize(self) -> int:
        return max(int(self._queue.qsize() - self._lender.stats().borrowed), 0)

    def empty(self) -> bool:
        return not self.qsize()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._queue, name, value)


def close_idle(queue: Any) -> None:
    """Take each connection out before closing it, since another thread may be about to use it."""
    taken = []
    with suppress(Empty):
        while True:
            taken.append(queue.get(block=False))
    with suppress(Full):
        for _ in taken:
            queue.put(None, block=False)
    for connection in filter(None, taken):
        connection.close()
