"""redis-py's private names, which only ``integrations/redis`` uses."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    import redis

    connection = redis.Connection()  # type: ignore[no-untyped-call]
    yield connection, "_connect _parser _resp2_fallback"
    yield connection._parser, "on_connect parse_error"


CONNECTIONS = PrivateNames("redis-py", _connections)
