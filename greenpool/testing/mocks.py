"""Connections that need no network."""

import random
from collections.abc import Callable
from itertools import count

import gevent

from greenpool.core.connection import Connection
from greenpool.core.options import check_count, check_seconds
from greenpool.hubs import FOREVER

_ports = count(1)


class MockConnection(Connection["MockConnection"]):
    """A connection that is its own ``raw``, and that records how a pool treats it.

    ``close_rate`` is its chance of dying each time that it is asked whether it is open.
    """

    reports_death = True
    movable = True

    def __init__(
        self,
        *,
        max_borrowers: int = 1,
        close_rate: float = 0.0,
        rng: random.Random | None = None,
    ) -> None:
        self.raw = self
        self.local_address = f"mock:{next(_ports)}"
        self.max_borrowers = max_borrowers
        self.multiplexed = max_borrowers > 1
        self.close_rate = close_rate
        self._random = (rng or random.Random()).random if close_rate else random.random
        #: False once it has died or been closed.
        self.alive = True
        #: How often the pool has called ``close`` and ``ping``.
        self.closes = 0
        self.pings = 0

    @property
    def closed(self) -> bool:
        """Whether the pool has closed it."""
        return self.closes > 0

    def die(self) -> None:
        """Act as if the server had dropped the connection."""
        self.alive = False
        self.changed()

    def is_open(self) -> bool:
        if self.close_rate and self._random() < self.close_rate:
            self.alive = False
        return self.alive

    def ping(self) -> bool:
        self.pings += 1
        return self.is_open()

    def close(self) -> None:
        self.alive = False
        self.closes += 1

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.local_address}{'' if self.alive else ' dead'}>"


class MockMaker:
    """Makes mock connections. Its attributes may be changed while a pool is using it.

    - ``connect_time``: seconds that a connect takes, or a function that returns them. Longer
      than the pool's ``connect_timeout`` makes a late connection, and ``math.inf`` a stuck one.
    - ``error``: an exception class or function that makes one; every connect then raises it.
    - ``fail_rate``: the chance that a connect is refused.
    - ``close_rate`` and ``max_borrowers``: passed to each connection. ``multiplexed=True``
      makes the default ``max_borrowers`` 100.
    """

    def __init__(
        self,
        connection_class: Callable[..., MockConnection] = MockConnection,
        *,
        connect_time: float | Callable[[], float] = 0.0,
        error: Callable[[], BaseException] | None = None,
        fail_rate: float = 0.0,
        close_rate: float = 0.0,
        multiplexed: bool = False,
        max_borrowers: int | None = None,
        seed: int | None = None,
    ) -> None:
        for name, rate in (("fail_rate", fail_rate), ("close_rate", close_rate)):
            if not 0 <= rate <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {rate!r}")
        if not callable(connect_time):
            check_seconds("connect_time", connect_time, zero=True)
        if max_borrowers is not None:
            check_count("max_borrowers", max_borrowers, least=1)
        if error is not None and not callable(error):
            raise TypeError(f"error must be an exception class or a function, not {error!r}")
        self.connection_class = connection_class
        self.connect_time = connect_time
        self.error = error
        self.fail_rate = fail_rate
        self.close_rate = close_rate
        self.max_borrowers = max_borrowers or (100 if multiplexed else 1)
        self.multiplexed = multiplexed or self.max_borrowers > 1
        self._rng = random.Random(seed)
        #: How many connects have begun, and every connection made, oldest first.
        self.attempts = 0
        self.connections: list[MockConnection] = []

    @property
    def open(self) -> list[MockConnection]:
        """The connections that the pool has not closed."""
        return [connection for connection in self.connections if not connection.closed]

    def make_connection(self, uri: str) -> MockConnection:
        self.attempts += 1
        error = self.error
        seconds = self.connect_time() if callable(self.connect_time) else self.connect_time
        if seconds:
            gevent.sleep(min(seconds, FOREVER))
        if error is not None:
            raise error()
        if self.fail_rate and self._rng.random() < self.fail_rate:
            raise ConnectionRefusedError("the mock refused the connection")
        connection = self.connection_class(
            max_borrowers=self.max_borrowers, close_rate=self.close_rate, rng=self._rng
        )
        self.connections.append(connection)
        return connection
