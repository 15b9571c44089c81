"""A connection whose driver is known: the one rule for ending a loan, and for abandoning one."""

import _socket
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakSet

from gevent import get_hub, getcurrent

from greenpool.core.errors import UncommittedWrites
from greenpool.core.options import check_seconds
from greenpool.hubs import log_soon, wait_until, weakly
from greenpool.locking import lock
from greenpool.makers.dbapi import monitor
from greenpool.makers.dbapi.connection import NOT_COMMITTED, DBAPIConnection
from greenpool.makers.dbapi.hooks import set_up_sql
from greenpool.makers.dbapi.monitor import Cancel, Monitor, Session
from greenpool.makers.dbapi.sockets import keeping_option, socket_at
from greenpool.makers.dbapi.waits import READ, Waits
from greenpool.wire import tcp

log = logging.getLogger("greenpool")

#: Seconds in which a connection that may have gone silent must answer a ping.
PING_WITHIN = 0.5


class CannotReset(Exception):
    """Connecting left something in the session that a reset would lose for good."""


class ConnectionGroup:
    """What the connections of one pool share: settings, a monitor, and news of the server."""

    def __init__(self, read_timeout: float, reset_session: bool, *, guard_writes: bool) -> None:
        if not isinstance(reset_session, bool):
            raise TypeError(f"reset_session must be True or False, not {reset_session!r}")
        self.read_timeout = check_seconds("read_timeout", read_timeout)
        self.reset_session = reset_session
        #: A loan that ends normally with uncommitted writes raises. Frameworks have their own rule.
        self.guard_writes = guard_writes
        self.monitor = Monitor()
        #: Some connection has reached a primary, so a read-only server is the wrong one.
        self.found_primary = False
        self._has_warned = False
        self._members: WeakSet[ServerConnection] = WeakSet()

    def add(self, connection: ServerConnection) -> None:
        with lock:
            self._members.add(connection)

    def doubt_all(self) -> None:
        """Have each connection answer a ping before its next loan.

        A query that timed out may just have been slow. But what silences one connection, such as a
        firewall that forgot it, tends to silence the rest, and nothing on an idle socket shows it.
        """
        with lock:
            for connection in self._members:
                connection.in_doubt, connection.ready = True, False

    def retire_all(self) -> None:
        with lock:
            for connection in self._members:
                connection.retired = True

    def warn_of_reset(self, reason: object) -> None:
        """Say, once, why connections are being closed after their loans. Never yields."""
        if not self._has_warned:
            self._has_warned = True
            message = (
                "a database session cannot be reset (%s), so its connection is not reused. To"
                " reuse sessions as they are left, set reset_session=False"
            )
            log_soon(log, logging.WARNING, message, reason)


class ServerConnection(DBAPIConnection):
    """From a driver whose socket and state can be seen. A subclass defines the next section."""

    #: The driver's connection class.
    raw_type: ClassVar[type]
    #: Gives one value, which is 1 if the server refuses everybody's writes.
    read_only_sql: ClassVar[str]
    movable = True

    def __init__(self, raw: Any, group: ConnectionGroup, waits: Waits) -> None:
        super().__init__(raw)
        descriptor = self.fileno()
        if descriptor is None:
            raise ConnectionError("connect() returned a connection that is not open")
        self.group = group
        self.waits = waits
        self.in_doubt = self.retired = False
        #: A statement of this loan was refused because something is read-only.
        self.write_refused = False
        #: What each loan starts with.
        self.read_timeout = self.own_read_timeout() or group.read_timeout
        self._descriptor = descriptor
        self._readable = tcp.readable_probe(descriptor)
        self._process = os.getpid()
        self._session: Session | None = None
        self._cancel: Cancel | None = None
        #: Whether the session is reset after each loan, and whether that is done or under way.
        self._resets = group.reset_session
        self._is_reset = self._resetting = False
        self._timeout_changed = False
        own_options = self.own_tcp_options()
        # The kernel's limit on unacknowledged data would override the user's keepalives too.
        self._sets_user_timeout = not own_options
        with socket_at(descriptor) as sock, keeping_option(sock, "TCP_USER_TIMEOUT"):
            self.local_address = tcp.local_address(sock)
            if not any(name.startswith("keepalives") for name in own_options):
                tcp.detect_dead_peer(sock, self.read_timeout)
        self._set_timeouts(self.read_timeout)
        group.add(self)

    # What each driver supplies.

    def own_read_timeout(self) -> float | None:
        """Return the read timeout that the user gave the driver."""
        return None

    def own_tcp_options(self) -> Collection[str]:
        """Name the keepalive and TCP timeout options that the user gave the driver."""
        return ()

    def is_quiet(self) -> bool:
        """Say whether it is open, with no query in flight and no reply left unread."""
        raise NotImplementedError

    def query(self, sql: str) -> list[Any]:
        """Run ``sql`` as it stands, opening no transaction, and return the last rows. Yields."""
        raise NotImplementedError

    def identify(self) -> Session:
        """Find out how the server knows this session. Yields."""
        raise NotImplementedError

    def remember_session(self, set_up: list[str]) -> None:
        """Note what a reset must put back, or raise ``CannotReset``. Yields."""
        raise NotImplementedError

    def roll_back(self, *, check_writes: bool) -> bool:
        """Roll back. If asked, say whether that undid any writes. Yields."""
        raise NotImplementedError

    def send_reset(self) -> None:
        """Start the session's reset, if possible with no wait for the answer."""
        raise NotImplementedError

    def read_reset(self) -> bool | None:
        """Say whether the reset worked, or ``None`` if it has not been answered. Never yields."""
        raise NotImplementedError

    def reset_driver(self) -> None:
        """Put back the part of the session that the driver keeps. Never yields."""

    def reset_in_part(self) -> None:
        """With no reset, put back those settings that the driver keeps on the server. May yield."""

    def make_cancel(self, session: Session) -> Cancel:
        """Gather what stopping the statement will take, while the connection is still open."""
        return Cancel(session)

    # The life of a connection.

    def finish_set_up(self) -> None:
        set_up = set_up_sql.pop(self.raw, [])
        super().finish_set_up()
        self._session = session = self.identify()
        if not self.group.found_primary:
            self.group.found_primary = not self._is_read_only()
        if self._resets:
            try:
                self.remember_session(set_up)
            except (CannotReset, self.raw.DatabaseError) as reason:
                if not self.is_quiet():
                    raise
                self.group.warn_of_reset(str(reason).partition("\n")[0])  # the rest may quote data
                self._resets = False
        self.waits.watch(self.group.monitor, session, self._descriptor, weakly(self._abandon))

    def get_ready(self) -> bool:
        """Finish the last loan's reset, and clear up any doubt. May yield."""
        self.ready = True
        try:
            while self._resetting:
                if not self._take_reset_answer():
                    self.waits.await_server(READ)
            if self.in_doubt and self.is_open():
                self._prove_alive()
        except self.raw.Error, OSError:
            return False
        return not self.retired

    def is_open(self) -> bool:
        """A server that ends an idle session says so or hangs up, and either can be read."""
        if self._resetting and not self._take_reset_answer():
            return not self.retired
        return self.is_quiet() and not (self.retired or self._readable())

    def ping(self) -> bool:
        return self.get_ready() and bool(self.query("SELECT 1"))

    def set_read_timeout(self, seconds: float) -> None:
        """Change the read timeout until the loan ends."""
        self._set_timeouts(seconds)
        self._timeout_changed = True

    def end_loan(self) -> bool:
        """Undo ``set_read_timeout``, and hang up unless it is open and quiet. Never yields."""
        if not self.is_quiet():
            self.hang_up()
            return False
        if self._timeout_changed:
            self._set_timeouts(self.read_timeout)
            self._timeout_changed = False
        return True

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        # A kill or timeout must not wait for a rollback. The server rolls back when we hang up.
        if not (self.end_loan() and (error is None or isinstance(error, Exception))):
            return False
        lost_writes = self.in_transaction() and self.roll_back(
            check_writes=error is None and self.group.guard_writes
        )
        if self.write_refused:
            self.write_refused = False
            if self.group.found_primary and self._is_read_only():
                self.group.retire_all()
        if self._read_settings(raw) != self._expected:
            self.put_settings_back()
        if not self.group.reset_session:
            self.reset_in_part()
        elif not self._resets:  # no reset could bring back what connecting left
            self.retired = True
        elif not self.retired:
            self.reset_driver()
            if not self._is_reset:
                self.send_reset()
                self._resetting, self.ready = True, False
            self._is_reset = False
        if lost_writes:
            raise UncommittedWrites(NOT_COMMITTED)
        return not self.retired

    @property
    def slow_close(self) -> bool:  # type: ignore[override]
        return self._is_busy() if self._cancel is None else not self._cancel.done

    def hang_up(self) -> None:
        """Close it, and have any statement cancelled. Never yields.

        If a greenlet is waiting on it, that one wakes to an error and finishes the closing.
        """
        if self._is_busy():
            self._abandon()
        if not self.waits.waiting:
            self.close_driver()
        elif (descriptor := self.fileno()) is not None:
            with socket_at(descriptor) as sock, suppress(OSError):
                sock.shutdown(_socket.SHUT_RDWR)

    def close_driver(self) -> None:
        self.raw.close()

    def close(self) -> None:
        self.hang_up()
        self.await_cancel()

    def await_cancel(self) -> None:
        """Yield until the statement that was abandoned, if any, has been stopped."""
        if (cancel := self._cancel) is not None and getcurrent() is not get_hub():
            wait_until(lambda: cancel.done, monitor.CANCEL_WITHIN + monitor.REACH_WITHIN)
            if not cancel.stopped:
                log.warning("an abandoned statement could not be cancelled, and may still run")

    def _is_busy(self) -> bool:
        return self.fileno() is not None and not (self._resetting or self.is_quiet())

    def _abandon(self) -> None:
        """Have the statement in flight cancelled, unless it is a parent process's."""
        if self.waits.met_silence:
            self.group.doubt_all()
        if self._session and self._cancel is None and self._process == os.getpid():
            self.retired = True
            self._cancel = self.make_cancel(self._session)
            self.group.monitor.submit(self._cancel)

    def _take_reset_answer(self) -> bool:
        """Say whether the answer has come. If it is a bad one, retire the connection."""
        try:
            worked = self.read_reset()
            if worked is None:
                return False
            if not worked:
                self.group.warn_of_reset("the server refused, or something was left over")
        except self.raw.Error, OSError:
            worked = False
        self._resetting = False
        self.retired |= not worked
        return True

    def _prove_alive(self) -> None:
        self.in_doubt = False
        self.waits.timeout = min(PING_WITHIN, self.read_timeout)
        try:
            self.query("SELECT 1")
        finally:
            self.waits.timeout = self.read_timeout
            if self.waits.met_silence:
                self.group.retire_all()

    def _is_read_only(self) -> bool:
        try:
            return int(self.query(self.read_only_sql)[0][0]) == 1
        except self.raw.DatabaseError:  # another product, which speaks the same protocol
            if not self.is_quiet():
                raise
            return False

    def _set_timeouts(self, seconds: float) -> None:
        self.waits.timeout = seconds
        if self._sets_user_timeout and (descriptor := self.fileno()) is not None:
            with socket_at(descriptor) as sock:
                tcp.set_user_timeout(sock, seconds)


def set_read_timeout(connection: Any, seconds: float) -> None:
    """Change the read timeout of a borrowed driver connection, until it is restored."""
    check_seconds("the read timeout", seconds)
    pooled = DBAPIConnection.of(connection)
    if not isinstance(pooled, ServerConnection):
        raise TypeError(
            "set_read_timeout() needs a PyMySQL, psycopg or psycopg2 connection that was borrowed"
            f" from a pool, not a {type(connection).__name__}"
        )
    pooled.set_read_timeout(seconds)
