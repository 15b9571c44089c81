"""Telling apart callers who want different things of the pool, and yet make the same call."""

import sys
from types import FrameType

import redis

_DJANGO_MODULES = ("django.core.cache.backends.redis", "django_redis.pool")


def is_django_cache() -> bool:
    """Say whether one of Django's cache backends is calling."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in _DJANGO_MODULES:
        frame = frame.f_back
    return frame is not None


def is_closing_client() -> bool:
    """Say whether a client is being closed. Only a dedicated one releases a connection then."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not redis.Redis.close.__code__:
        frame = frame.f_back
    return frame is not None
