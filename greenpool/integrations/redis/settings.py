"""Sorting a pool's keywords into greenpool's options, redis-py's settings, and the refused."""

import math
from typing import Any, cast

from redis.connection import DefaultParser

from greenpool.core.options import PoolOptions, check_count

MAX_CONNECTIONS = 100

_NO_CACHING = "client-side caching needs each connection to have one user"
_NO_OCSP = "it does not check OCSP"
#: Keywords that cannot be honoured, unless they are off, and why.
_REFUSED = {
    "cache": _NO_CACHING,
    "cache_config": _NO_CACHING,
    "cache_factory": _NO_CACHING,
    "ssl_validate_ocsp": _NO_OCSP,
    "ssl_validate_ocsp_stapled": _NO_OCSP,
    "ssl_ocsp_context": _NO_OCSP,
    "ssl_ocsp_expected_cert": _NO_OCSP,
    "socket_type": "it tries every address of the host",
    "queue_class": "it serves waiting callers in order",
}


def refusal(keyword: str, reason: str) -> TypeError:
    return TypeError(f"greenpool's Redis pool cannot honour {keyword}: {reason}")


def take_options(keywords: dict[str, Any], max_connections: int | None) -> PoolOptions:
    """Remove greenpool's options from ``keywords``, and return them."""
    options = {name: keywords.pop(name) for name in PoolOptions.__annotations__ if name in keywords}
    if max_connections:
        check_count("max_connections", max_connections, least=1)
        if options.setdefault("max_size", max_connections) != max_connections:
            raise TypeError("max_size is another name for max_connections: give only one")
    options.setdefault("max_size", MAX_CONNECTIONS)
    if "timeout" in keywords:  # as redis-py's BlockingConnectionPool has it
        timeout = keywords.pop("timeout")
        options.setdefault("borrow_timeout", math.inf if timeout is None else timeout)
    if interval := keywords.get("health_check_interval"):
        options.setdefault("ping_interval", interval)
    return cast("PoolOptions", options)


def drop_unusable(keywords: dict[str, Any]) -> None:
    """Remove the keywords that mean nothing here, and refuse those that ask for the impossible."""
    for keyword, reason in _REFUSED.items():
        if keywords.pop(keyword, None) not in (None, False):
            raise refusal(keyword, reason)
    # Django passes redis-py's default. All of redis-py's own parsers give the same replies.
    parser = keywords.pop("parser_class", DefaultParser)
    if not getattr(parser, "__module__", "").startswith("redis."):
        raise refusal("parser_class", "hiredis parses every reply")
    # A cluster client passes these, for client-side caching and for maintenance notices.
    keywords.pop("metadata_resolver", None)
    keywords.pop("oss_cluster_maint_notifications_handler", None)
    if getattr(keywords.pop("maint_notifications_config", None), "enabled", None) is True:
        raise refusal("maint_notifications_config", "it does not act on maintenance notices")
