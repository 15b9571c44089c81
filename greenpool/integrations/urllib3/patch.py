"""Putting every urllib3 pool in the process on greenpool."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any, Unpack

import gevent.events
from urllib3 import HTTPConnectionPool, PoolManager

from greenpool.core.options import check_seconds
from greenpool.integrations.urllib3.early_imports import mend_early_imports
from greenpool.integrations.urllib3.family import DropInOptions, Family
from greenpool.integrations.urllib3.hooks import Shortcut
from greenpool.integrations.urllib3.managers import remembering_keys
from greenpool.integrations.urllib3.pools import PoolMixin, adopt
from greenpool.integrations.urllib3.support import is_supported
from greenpool.integrations.urllib3.urls import SHORTCUTS
from greenpool.wire.private.requests import HELPERS

SHARED_IDLE_TIMEOUT = 2.0


class Patch(Family):
    """The installed patch. As a context manager, it undoes itself on exit."""

    def __init__(self, shared_idle_timeout: float, options: DropInOptions) -> None:
        super().__init__(options)
        self._shared_idle = check_seconds("shared_idle_timeout", shared_idle_timeout, zero=True)
        self._changes = ExitStack()

    def undo(self) -> None:
        """Send later requests to stock code. Those in flight or queued run on to their ends."""
        if Family.installed is self:
            Family.installed = None
        self.undone = True
        self._changes.close()
        for pool in self.pools():
            if pool.stats().waiting or pool.stats().borrowed:
                pool.retire_all()
            else:
                pool.close()

    def close(self, timeout: float = 0) -> None:
        """Undo the patch, and give requests ``timeout`` seconds to end. May yield."""
        self.undo()
        super().close(timeout)

    def __exit__(self, *exc_info: object) -> None:
        self.undo()

    def _install(self) -> None:
        Family.installed = self
        if not self.supported:
            return
        # Every request passes here first, in whatever subclass, and no other tool wraps it. So
        # pools that exist already are caught too, and botocore need not be imported.
        self._replace(HTTPConnectionPool, "_get_timeout", self._adopting)
        self._replace(PoolManager, "connection_from_context", remembering_keys)
        self._take(SHORTCUTS)
        if find_spec("requests") and is_supported(HELPERS):
            self._install_in_requests()
        mend_early_imports()
        gevent.events.subscribers.append(mend_early_imports)
        self._changes.callback(gevent.events.subscribers.remove, mend_early_imports)

    def _install_in_requests(self) -> None:
        import requests.api

        from greenpool.integrations.requests import SharingSessions
        from greenpool.integrations.urllib3.shortcuts import SHORTCUTS as IN_REQUESTS

        self._take(IN_REQUESTS)
        if idle := self._shared_idle:
            self._replace(
                requests.api, "sessions", lambda stock: SharingSessions(stock, self, idle)
            )

    def _take(self, shortcuts: Iterable[Shortcut]) -> None:
        for shortcut in shortcuts:
            self._replace(shortcut.owner, shortcut.name, shortcut.wrap)

    def _replace(self, owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
        def put_back() -> None:
            if getattr(owner, name) is ours:  # or else the program has put its own there since
                setattr(owner, name, original)

        if (original := getattr(owner, name, None)) is not None:
            setattr(owner, name, ours := wrap(original))
            self._changes.callback(put_back)

    def _adopting(self, stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def _get_timeout(pool: Any, timeout: Any) -> Any:
            if not isinstance(pool, PoolMixin) and isinstance(adopt(pool, self), PoolMixin):
                return pool._get_timeout(timeout)
            return stock(pool, timeout)

        return _get_timeout


def patch_urllib3(
    *, shared_idle_timeout: float | None = None, **options: Unpack[DropInOptions]
) -> Patch:
    """Put urllib3, requests and botocore on greenpool, for the whole process.

    Calling it again returns the same patch, unless it gives options, which replace the old ones.
    ``shared_idle_timeout`` is how long calls like ``requests.get`` keep a connection for each
    other: 2 seconds by default, and 0 for never.
    """
    current = Family.installed
    if isinstance(current, Patch) and shared_idle_timeout is None and not options:
        return current
    idle = SHARED_IDLE_TIMEOUT if shared_idle_timeout is None else shared_idle_timeout
    patch = Patch(idle, options)
    if isinstance(current, Patch):
        if (current.options, current.read_timeout, current._shared_idle) == (
            patch.options,
            patch.read_timeout,
            idle,
        ):
            return current
        current.undo()
    patch._install()
    return patch
