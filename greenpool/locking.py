"""The lock between native threads."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gevent.monkey import get_original

#: A lock between native threads, patched or not. Nothing yields while it holds one. It is
#: reentrant because a finalizer or signal handler can run anywhere.
native_lock: Callable[[], AbstractContextManager[bool]] = get_original("_thread", "RLock")

#: Guards the bookkeeping of every pool. Python runs one thread at a time anyway, and with a single
#: lock there is no order of locks to get wrong.
lock: Any = native_lock()

if hasattr(os, "register_at_fork"):  # so that a child finds no other thread's work half done
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
