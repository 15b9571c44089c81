"""A pool whose server is whichever one Redis Sentinel names."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Iterable
from typing import Any

import redis
from redis import sentinel

from greenpool.integrations.redis.maker import Address
from greenpool.integrations.redis.pool import ConnectionPool

_PLAIN_CLASSES: dict[type, type] = {
    sentinel.SentinelManagedConnection: redis.Connection,
    sentinel.SentinelManagedSSLConnection: redis.SSLConnection,
}


class SentinelConnectionPool(sentinel.SentinelConnectionPool, ConnectionPool):
    """The ``connection_pool_class`` for a ``Sentinel``'s ``master_for`` and ``slave_for``.

    redis-py's part asks the sentinels for each new connection, and calls ``disconnect`` when they
    name another master.
    """

    def __init__(self, service_name: str, sentinel_manager: Any, **keywords: Any) -> None:
        usual = redis.SSLConnection if keywords.pop("ssl", False) else redis.Connection
        kind = keywords.get("connection_class", usual)
        keywords["connection_class"] = _PLAIN_CLASSES.get(kind, kind)
        if keywords.get("check_connection"):
            keywords["redis_connect_func"] = _and_ping(keywords.get("redis_connect_func"))
        super().__init__(service_name, sentinel_manager, **keywords)
        del self.connection_kwargs["connection_pool"]  # only Sentinel's own connections take it
        self._lender.expects_master = self.is_master

    def _locator(self) -> Callable[[], Iterable[Address]]:
        proxy = self.proxy
        return (lambda: [proxy.get_master_address()]) if self.is_master else proxy.rotate_slaves

    def _uri(self, sample: Any) -> str:
        role = "master" if self.is_master else "replica"
        return f"redis+sentinel://{self.proxy.service_name}/{sample.db}?role={role}"


def _and_ping(log_in: Callable[[Any], None] | None) -> Callable[[Any], None]:
    def log_in_and_ping(connection: Any) -> None:
        if log_in is None:
            connection.on_connect()
        else:
            log_in(connection)
        connection.send_command("PING")
        connection.read_response()

    return log_in_and_ping
