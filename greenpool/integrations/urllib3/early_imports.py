"""Mending libraries that were imported before gevent patched the process."""

import queue
import ssl
import sys
from typing import Any

from gevent.monkey import get_original, is_module_patched
from urllib3.connectionpool import ConnectionPool

from greenpool.wire.tls import ANY_CONTEXT

_STANDARD_QUEUE = get_original("queue", "LifoQueue")


def mend_early_imports(event: object = None) -> None:
    """Give them the classes that they would have found if they had been imported afterwards."""
    # The setters of the old context class recurse without end.
    for name in ("urllib3.util.ssl_", "botocore.httpsession"):
        module: Any = sys.modules.get(name)
        if getattr(module, "SSLContext", None) is ANY_CONTEXT:
            module.SSLContext = ssl.SSLContext
    # On patched locks, the old queue can yield while a new pool fills it. A manager's lock, if it
    # is as old, keeps no greenlet out, so each would make a pool, and each pool has its own cap.
    if ConnectionPool.QueueCls is _STANDARD_QUEUE and is_module_patched("threading"):
        ConnectionPool.QueueCls = queue.LifoQueue
