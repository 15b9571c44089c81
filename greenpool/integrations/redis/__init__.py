"""A ``connection_pool=`` for redis-py, on which many greenlets' commands share a connection."""

from greenpool.integrations import needs

with needs("redis hiredis", extra="redis"):
    from greenpool.integrations.redis.pool import ConnectionPool
    from greenpool.integrations.redis.sentinel import SentinelConnectionPool

__all__ = ["ConnectionPool", "SentinelConnectionPool"]
