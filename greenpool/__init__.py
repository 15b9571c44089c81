"""A connection pool for gevent.

Importing this package patches nothing, starts nothing, and imports neither ``ssl`` nor urllib3.
"""

from typing import TYPE_CHECKING

from greenpool.core.connection import Connection, ConnectionMaker
from greenpool.core.errors import (
    BorrowTimeout,
    ConnectError,
    ConnectTimeout,
    InvalidToken,
    PoolClosed,
    PoolError,
    PoolFull,
    UncommittedWrites,
)
from greenpool.core.events import Event, EventSource
from greenpool.core.group import PoolGroup
from greenpool.core.options import PoolOptions
from greenpool.core.router import ConnectionPool
from greenpool.core.state import ConnectionState, State
from greenpool.core.stats import Stats
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool

if TYPE_CHECKING:
    from greenpool.integrations.urllib3 import patch_urllib3
else:

    def __getattr__(name):
        if name != "patch_urllib3":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from greenpool.integrations.urllib3 import patch_urllib3

        return patch_urllib3


__all__ = [
    "BorrowTimeout",
    "ConnectError",
    "ConnectTimeout",
    "Connection",
    "ConnectionMaker",
    "ConnectionPool",
    "ConnectionState",
    "Event",
    "EventSource",
    "InvalidToken",
    "PoolClosed",
    "PoolError",
    "PoolFull",
    "PoolGroup",
    "PoolOptions",
    "State",
    "Stats",
    "Token",
    "URIPool",
    "UncommittedWrites",
    "patch_urllib3",
]
