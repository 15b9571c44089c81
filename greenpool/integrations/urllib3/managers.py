"""urllib3's managers, for explicit use."""

from __future__ import annotations

from functools import partial
from typing import Any, cast

import urllib3

from greenpool.core.stats import Stats
from greenpool.integrations.urllib3.family import DropInOptions, Family
from greenpool.integrations.urllib3.pools import serve


def take_options(keywords: dict[str, Any]) -> DropInOptions:
    """Remove greenpool's options from ``keywords``, and return them."""
    names = keywords.keys() & DropInOptions.__annotations__.keys()
    return cast(DropInOptions, {name: keywords.pop(name) for name in names})


def serve_manager(manager: Any, family: Family, shared_idle: float = 0.0) -> None:
    """Have a manager put each pool that it makes on greenpool."""
    manager.pool_classes_by_scheme = {
        scheme: partial(_make_pool, kind, family, shared_idle)
        for scheme, kind in manager.pool_classes_by_scheme.items()
    }


def _make_pool(kind: type, family: Family, shared_idle: float, /, *args: Any, **kwargs: Any) -> Any:
    return serve(kind(*args, **kwargs), family, shared_idle)


class PoolManager(urllib3.PoolManager):
    """``urllib3.PoolManager``. It also takes greenpool's options, by keyword."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        #: The pools behind this manager.
        self.family = Family(take_options(kwargs))
        super().__init__(*args, **kwargs)

    def stats(self) -> Stats:
        """Return the sum over all origins."""
        return self.family.stats()

    def _new_pool(self, *args: Any, **kwargs: Any) -> Any:
        return serve(super()._new_pool(*args, **kwargs), self.family)


class ProxyManager(PoolManager, urllib3.ProxyManager):
    """``urllib3.ProxyManager``. It also takes greenpool's options, by keyword."""
