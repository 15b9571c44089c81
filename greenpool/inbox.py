"""How one native thread has another's hub do something.

gevent's ``run_callback_threadsafe`` changes the loop's count of active watchers, which the loop's
own thread changes too, without the GIL. Now and then an update is lost, and from then on the loop
either never ends or raises ``LoopExit`` while greenlets are waiting. An async watcher is safe.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

#: The attribute of a hub that holds its inbox.
_NAME = "greenpool_inbox"


class Inbox:
    """Takes calls from any thread for one loop, which it does not keep running."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._calls: deque[tuple[object, ...]] = deque()
        self.signal = loop.async_(ref=False)
        self.signal.start(self._deliver)

    def put(self, callback: Callable[..., object], *args: object) -> None:
        self._calls.append((callback, *args))
        self.signal.send()

    def _deliver(self) -> None:
        while self._calls:
            self._loop.run_callback(*self._calls.popleft())


def inbox_of(hub: Any) -> Inbox | None:
    return getattr(hub, _NAME, None)


def open_inbox(hub: Any) -> None:
    """Give this thread's ``hub`` an inbox, unless it has one."""
    if not hasattr(hub, _NAME) and hub.loop is not None:
        setattr(hub, _NAME, Inbox(hub.loop))


def close_inbox(hub: Any) -> None:
    """Let go of the inbox of a hub that will not run again."""
    if (inbox := vars(hub).pop(_NAME, None)) is None:
        return
    if hub.loop is not None:
        inbox.signal.close()
    else:  # the loop was destroyed, and stopping one of its watchers can abort the process
        inbox.signal.callback = None
