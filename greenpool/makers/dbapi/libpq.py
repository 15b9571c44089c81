"""What psycopg and psycopg2 have in common: both wrap libpq, and leave the waiting to us."""

from __future__ import annotations

import math
from typing import Any

from gevent import get_hub
from gevent.hub import Waiter

from greenpool.core.hubs import for_timer
from greenpool.makers.dbapi.connection import ServerConnection

# libpq's transaction states.
IDLE, ACTIVE, IN_TRANSACTION, FAILED = range(4)
QUIET = frozenset({IDLE, IN_TRANSACTION, FAILED})


class Line:
    """Waits on one connection's socket. It does not refer to the connection, which refers to it."""

    def __init__(self, timeout: float = math.inf) -> None:
        self.timeout = timeout
        self.met_silence = False
        #: The descriptor that a greenlet is waiting on now.
        self.waiting_on: int | None = None

    def wait_for(self, descriptor: int, events: int, seconds: float) -> bool:
        """Yield until the socket is readable (1), writable (2) or either. False: time ran out."""
        hub = get_hub()
        waiter: Waiter[bool] = Waiter(hub)
        watcher = hub.loop.io(descriptor, events)
        # The lower priority lets a reply win when the hub was held up and both are due.
        timer = hub.loop.timer(for_timer(seconds), priority=-1)
        self.waiting_on = descriptor
        try:
            watcher.start(waiter.switch, True)
            timer.start(waiter.switch, False, update=True)
            return waiter.get()
        finally:
            self.waiting_on = None
            timer.close()
            watcher.close()

    def give_up(self) -> str:
        """Note that the read timeout has passed, and return what to tell the caller."""
        self.met_silence = True
        return f"the server was silent for {self.timeout:g} s (read_timeout), so we hung up"


class LibpqConnection(ServerConnection):
    #: The driver's error for a statement in a failed transaction.
    failed_transaction: type[Exception]

    def __init__(self, raw: Any, read_timeout: float, line: Line) -> None:
        self._line = line
        super().__init__(raw, read_timeout)

    def fileno(self) -> int | None:
        return open_descriptor(self.raw)

    def is_waiting(self) -> bool:
        return self._line.waiting_on is not None

    def met_silence(self) -> bool:
        return self._line.met_silence

    def limit_waits(self, seconds: float) -> None:
        self._line.timeout = seconds

    def commit(self) -> None:
        # The server would answer COMMIT by rolling back, and report no error.
        if self.raw.info.transaction_status == FAILED:
            raise self.failed_transaction(
                "nothing was committed: a statement failed earlier in the transaction"
            )
        self.raw.commit()

    def close(self) -> None:
        super().close()
        if self.raw.closed and not self.is_waiting():
            self.raw.close()  # a broken connection counts as closed, but may still hold its socket


def open_descriptor(raw: Any) -> int | None:
    return None if raw.closed else int(raw.fileno())
