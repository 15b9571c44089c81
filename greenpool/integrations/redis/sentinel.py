"""A pool whose server is whichever one Redis Sentinel names."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import redis
from redis import sentinel

from greenpool.core.hubs import weakly
from greenpool.integrations.redis.maker import Address
from greenpool.integrations.redis.pool import ConnectionPool

_PLAIN_CLASSES: dict[type, type] = {
    sentinel.SentinelManagedConnection: redis.Connection,
    sentinel.SentinelManagedSSLConnection: redis.SSLConnection,
}


class SentinelConnectionPool(ConnectionPool):
    """The ``connection_pool_class`` for a ``Sentinel``'s ``master_for`` and ``slave_for``.

    The sentinels are asked for each new connection.
    """

    def __init__(
        self,
        service_name: str,
        sentinel_manager: sentinel.Sentinel,
        *,
        is_master: bool = True,
        ssl: bool = False,
        check_connection: bool = False,
        **keywords: Any,
    ) -> None:
        self.service_name = service_name
        self.sentinel_manager = sentinel_manager
        self.is_master = is_master
        self._service = _Service(service_name, sentinel_manager, weakly(self.disconnect))
        kind = keywords.pop("connection_class", redis.SSLConnection if ssl else redis.Connection)
        if check_connection:
            keywords["redis_connect_func"] = _and_ping(keywords.get("redis_connect_func"))
        super().__init__(_PLAIN_CLASSES.get(kind, kind), **keywords)
        self._lender.expects_master = is_master

    @property
    def master_address(self) -> Address | None:
        """Where the master was when the sentinels were last asked."""
        return self._service.master

    def get_master_address(self) -> Address:
        """Ask the sentinels where the master is. May yield."""
        return self._service.find_master()[0]

    def _locator(self) -> Callable[[], Iterable[Address]]:
        return self._service.find_master if self.is_master else self._service.find_replicas

    def _uri(self, sample: Any) -> str:
        role = "master" if self.is_master else "replica"
        return f"redis+sentinel://{self.service_name}/{sample.db}?role={role}"


class _Service:
    """Asks the sentinels, and calls ``on_failover`` when they name another master."""

    def __init__(self, name: str, manager: Any, on_failover: Callable[[], None]) -> None:
        self._name = name
        self._manager = manager
        self._on_failover = on_failover
        self.master: Address | None = None

    def find_master(self) -> list[Address]:
        address = self._manager.discover_master(self._name)
        previous, self.master = self.master, address
        if previous not in (None, address):
            self._on_failover()
        return [address]

    def find_replicas(self) -> Iterator[Address]:
        """Give the replicas in random order, and then the master as a last resort."""
        replicas = list(self._manager.discover_slaves(self._name))
        yield from random.SystemRandom().sample(replicas, len(replicas))
        try:
            yield self._manager.discover_master(self._name)
        except sentinel.MasterNotFoundError:
            raise sentinel.SlaveNotFoundError(f"No slave found for {self._name!r}") from None


def _and_ping(log_in: Callable[[Any], None] | None) -> Callable[[Any], None]:
    def log_in_and_ping(connection: Any) -> None:
        if log_in is None:
            connection.on_connect()
        else:
            log_in(connection)
        connection.send_command("PING")
        connection.read_response()

    return log_in_and_ping
