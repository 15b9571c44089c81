"""What psycopg and psycopg2 have in common: both wrap libpq, and leave the waiting to us."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from gevent import get_hub
from gevent.hub import Waiter

from greenpool.hubs import for_timer
from greenpool.makers.dbapi import old_libpq, postgresql
from greenpool.makers.dbapi.monitor import Cancel, Session
from greenpool.makers.dbapi.postgresql import PostgresSession, Reset
from greenpool.makers.dbapi.server import ServerConnection
from greenpool.makers.dbapi.sockets import duplicate, socket_at
from greenpool.makers.dbapi.waits import READ, WRITE, Waits

# libpq's transaction states.
IDLE, ACTIVE, IN_TRANSACTION, FAILED = range(4)
QUIET = frozenset({IDLE, IN_TRANSACTION, FAILED})

# What libpq's polling functions return.
_POLL_FAILED, _POLL_READING, _POLL_WRITING, _POLL_OK = range(4)

_READ_ONLY = "25006"
_NOT_SUPPORTED = "0A000"


class SocketWaits(Waits):
    """Waits on ``descriptor``, on the hub of whichever thread is calling."""

    descriptor = -1

    def wait_for(self, events: int, seconds: float) -> bool:
        hub = get_hub()
        waiter: Waiter[bool] = Waiter(hub)
        watcher = hub.loop.io(self.descriptor, events)
        # The lower priority lets a reply win when the hub was held up and both are due.
        timer = hub.loop.timer(for_timer(seconds), priority=-1)
        try:
            watcher.start(waiter.switch, True)
            timer.start(waiter.switch, False, update=True)
            return waiter.get()
        finally:
            timer.close()
            watcher.close()


class LibpqConnection(ServerConnection):
    read_only_sql = postgresql.READ_ONLY
    #: The driver's error for a statement in a failed transaction.
    failed_transaction: ClassVar[type[Exception]]

    # What each driver supplies.

    @staticmethod
    def connect_with(parameters: dict[str, Any]) -> Any:
        raise NotImplementedError

    @staticmethod
    def query_on(raw: Any, sql: str) -> list[Any]:
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        """Return what libpq was given to connect with, or found in the environment."""
        raise NotImplementedError

    def cancel_connection(self) -> Any:
        """Return what acts as psycopg's ``PGcancelConn``, or ``None`` before libpq 17."""
        raise NotImplementedError

    def locate_libpq(self) -> tuple[str, int]:
        """Return the file that has libpq's functions, and the address of the ``PGconn``."""
        raise NotImplementedError

    # The rest.

    def fileno(self) -> int | None:
        return open_descriptor(self.raw)

    def own_tcp_options(self) -> Collection[str]:
        given = self.parameters()
        if given.get("keepalives") != "0":  # which alone says no more than the default does
            given.pop("keepalives", None)
        return [name for name in given if name.startswith(("keepalives", "tcp_user_timeout"))]

    def query(self, sql: str) -> list[Any]:
        return self.query_on(self.raw, sql)

    def identify(self) -> Session:
        info = self.raw.info
        with socket_at(self.raw.fileno()) as sock:
            self._peer = peer = sock.getpeername()
        place = {
            "host": info.host,
            "port": info.port,
            "hostaddr": peer[0] if isinstance(peer, tuple) else "",
        }
        parameters = {**self.parameters(), **place, "target_session_attrs": "any"}
        session = partial(
            PostgresSession,
            address=tuple(place.values()),
            connect=partial(self.connect_with, {**parameters, "connect_timeout": 0}),
            query=self.query_on,
        )
        try:
            ((process, started, now),) = self.query(postgresql.IDENTITY)
        except self.raw.DatabaseError:  # another product, which speaks the same protocol
            if not self.is_quiet():
                raise
            return session(proxied=True)
        return session(
            proxied=int(process) != info.backend_pid,
            process=int(process),
            server_started=started,
            seen_at=now,
        )

    def remember_session(self, set_up: list[str]) -> None:
        text = "\n".join(set_up)
        # A pooler may run each statement in another session, so these go with each question.
        if self._session and self._session.proxied and (sets := postgresql.last_sets(set_up)):
            with suppress(self.raw.ProgrammingError):  # the role that they chose may not redo them
                self._reset = Reset(lambda sql: self.query(sets + sql), text)
                return
        self._reset = Reset(self.query, text)

    def make_cancel(self, session: Session) -> Cancel:
        descriptor = self.fileno()
        if descriptor is None or (request := self._cancel_request()) is None:
            return Cancel(session)
        # PgBouncer forgets a client that has said goodbye, and then ignores its cancel request.
        sock = None if self.waits.waiting else duplicate(descriptor, take_over=session.proxied)
        return Cancel(session, request, sock)

    def _cancel_request(self) -> Callable[[], None] | None:
        if (canceller := self.cancel_connection()) is not None:
            return partial(_send_cancel_request, canceller)
        process = self.raw.info.backend_pid
        return old_libpq.cancel_request(*self.locate_libpq(), process, self._peer)

    def note_error(self, error: Any) -> None:
        """Act on an error that says something about the other connections too."""
        if error.diag.sqlstate == _READ_ONLY:
            self.write_refused = True
        elif (error.diag.sqlstate, error.diag.source_function) == (
            _NOT_SUPPORTED,
            "RevalidateCachedQuery",
        ):
            self.forget_prepared()
            self.group.retire_all()  # a migration has outdated what each of them has prepared

    def forget_prepared(self) -> None:
        """Stop the driver from using the statements that it has prepared."""

    def check_can_commit(self, status: int) -> None:
        # The server would answer COMMIT by rolling back, and report no error.
        if status == FAILED:
            raise self.failed_transaction(
                "nothing was committed: a statement failed earlier in the transaction"
            )


def open_descriptor(raw: Any) -> int | None:
    return None if raw.closed else int(raw.fileno())


def _send_cancel_request(canceller: Any) -> None:
    """Yields until the server has taken it."""
    waits = SocketWaits()
    wanted: dict[int, int] = {_POLL_READING: READ, _POLL_WRITING: WRITE}
    try:
        canceller.start()
        status = _POLL_WRITING
        while status in wanted:
            waits.descriptor = canceller.socket
            waits.wait_for(wanted[status], math.inf)
            status = canceller.poll()
        if status != _POLL_OK:
            raise ConnectionError("the cancel request failed")
    finally:
        canceller.reset()
