"""How one native thread has another's hub do something.

gevent's ``run_callback_threadsafe`` changes the loop's count of active watchers, which the loop's
own thread changes too, without the GIL. Now and then an update is lost, and from then on the loop
either never ends or raises ``LoopExit`` while greenlets are waiting. An async watcher is safe.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from greenpool.locking import lock

#: The attribute of a hub that holds its inbox.
_NAME = "greenpool_inbox"


class Inbox:
    """Takes calls from any thread for one loop, which it does not keep running."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._calls: deque[tuple[object, ...]] = deque()
        self._signal = loop.async_(ref=False)
        self._signal.start(self._deliver)

    def put(self, callback: Callable[..., object], *args: object) -> bool:
        """False: it is closed."""
        with lock:  # or the loop could be destroyed in the middle of ``send``
            if self._signal is None:
                return False
            self._calls.append((callback, *args))
            self._signal.send()
        return True

    def close(self) -> bool:
        """Take no more calls. True: some were left, and the loop's next turn will make them."""
        with lock:
            signal, self._signal = self._signal, None
        if signal is None:
            return False
        if not self._loop.ptr:  # it was destroyed, and stopping a watcher can abort the process
            signal.callback = None
            self._calls.clear()
            return False
        signal.close()
        were_left = bool(self._calls)
        self._deliver()
        return were_left

    def _deliver(self) -> None:
        while self._calls:
            self._loop.run_callback(*self._calls.popleft())


def inbox_of(hub: Any) -> Inbox | None:
    return getattr(hub, _NAME, None)


def open_inbox(hub: Any) -> None:
    """Give this thread's ``hub`` an inbox, unless it has had one."""
    if not hasattr(hub, _NAME) and hub.loop is not None:
        setattr(hub, _NAME, Inbox(hub.loop))


def close_inbox(hub: Any) -> bool:
    """Close the inbox of a hub whose end has come. True: it needs one more turn."""
    inbox = inbox_of(hub)
    return inbox is not None and inbox.close()
