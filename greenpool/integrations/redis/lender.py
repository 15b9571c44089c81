"""One server's two pools, with their errors in redis-py's terms."""

import copy
from typing import Any

import redis
from gevent import get_hub

from greenpool.core.errors import ConnectError, PoolError
from greenpool.core.group import PoolGroup
from greenpool.core.options import PoolOptions
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.forking import on_fork
from greenpool.integrations.redis.exchange import Exchange
from greenpool.integrations.redis.maker import Dialer, PrivateMaker, SharedMaker

#: A cluster client takes any other ConnectionError to mean that the node is down.
_PoolIsFull: type[Exception] = getattr(
    redis.exceptions, "MaxConnectionsError", redis.ConnectionError
)


class SharedLoan:
    """One loan of a shared connection, for all the callers whose commands go out in one write.

    A loan for each caller would add a quarter to the cost of a command.
    """

    __slots__ = ("callers", "connection", "first", "token")

    def __init__(self, token: Token[None], first: Exchange) -> None:
        self.token = token
        self.connection: Any = token.connection
        #: Others may join for as long as this has not been sent.
        self.first = first
        self.callers = 1


class Lender:
    """Each kind of connection has a pool, so that blocked callers never hold up the others."""

    def __init__(self, uri: str, dialer: Dialer, options: PoolOptions) -> None:
        self.pools: PoolGroup[Any] = PoolGroup(**options)
        self.shared = self.pools.new_pool(uri, SharedMaker(dialer))
        self.private = self.pools.new_pool(f"{uri}#private", PrivateMaker(dialer), min_idle=0)
        #: The server is meant to be a Sentinel's master, so a refusal to write means a failover.
        self.expects_master = False
        self._latest: SharedLoan | None = None
        on_fork(self, Lender.stop_joining)

    def send(self, exchange: Exchange) -> SharedLoan:
        """Send commands on a shared connection. The caller must :meth:`leave` later. May yield."""
        loan = self._latest
        if (
            loan is not None
            and loan.first.pieces is not None
            and loan.connection.hub is get_hub()
            and loan.connection.max_borrowers
        ):
            loan.callers += 1
        else:
            loan = self._latest = SharedLoan(borrow(self.shared), exchange)
        loan.connection.send(exchange)
        return loan

    def leave(self, loan: SharedLoan) -> None:
        loan.callers -= 1
        if not loan.callers:
            if self._latest is loan:
                self._latest = None
            self.shared.restore(loan.token, None)

    def stop_joining(self) -> None:
        """Have the next caller ask the pool, since the connection in use may be unfit."""
        self._latest = None

    def retire_all(self) -> None:
        self.stop_joining()
        self.pools.retire_all()


def borrow[RawT](pool: URIPool[RawT]) -> Token[RawT]:
    """May yield."""
    try:
        return pool.borrow()
    except PoolError as error:
        raise translate(error) from error


def translate(error: PoolError) -> Exception:
    """Return the error that redis-py's own pool would raise in the place of ``error``."""
    if not isinstance(error, ConnectError):
        return _PoolIsFull(f"No connection available: {error}")
    cause = error.__cause__
    if isinstance(cause, redis.RedisError):
        return copy.copy(cause)  # many callers may be told of one failure
    if isinstance(error, TimeoutError) or isinstance(cause, TimeoutError):
        return redis.TimeoutError(f"Timeout connecting to server: {error}")
    return redis.ConnectionError(str(error))
