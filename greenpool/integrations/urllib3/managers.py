"""urllib3's managers, for explicit use."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import urllib3
from urllib3.poolmanager import key_fn_by_scheme

from greenpool.core.stats import Stats
from greenpool.integrations.urllib3.early_imports import mend_early_imports
from greenpool.integrations.urllib3.family import DropInOptions, Family
from greenpool.integrations.urllib3.pools import adopt

_STOCK_KEYS = tuple(key_fn_by_scheme.values())
_STOCK_FIND = urllib3.PoolManager.connection_from_pool_key
_MAX_KEYS = 64
#: Settings that are no secret. Keys made of these alone serve every manager, even a new one.
_PUBLIC = frozenset({"scheme", "host", "port", "maxsize", "block", "cert_reqs", "ca_certs"})
_public_keys: dict[object, object] = {}


def take_options(keywords: dict[str, Any]) -> DropInOptions:
    """Remove greenpool's options from ``keywords``, and return them."""
    names = keywords.keys() & DropInOptions.__annotations__.keys()
    return cast(DropInOptions, {name: keywords.pop(name) for name in names})


def adopt_manager(manager: Any, family: Family, shared_idle: float = 0.0) -> None:
    """Have a manager put each pool that it makes on greenpool."""
    manager.pool_classes_by_scheme = {
        scheme: partial(_make_pool, kind, family, shared_idle)
        for scheme, kind in manager.pool_classes_by_scheme.items()
    }


def _make_pool(kind: type, family: Family, shared_idle: float, /, *args: Any, **kwargs: Any) -> Any:
    mend_early_imports()
    return adopt(kind(*args, **kwargs), family, shared_idle)


def remembering_keys(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``connection_from_context``, which spends most of its time making the same keys."""

    def connection_from_context(manager: Any, request_context: dict[str, Any]) -> Any:
        try:
            key = _key_for(manager, request_context)
        except KeyError, TypeError:  # a setting that cannot be hashed, or one to complain of
            key = None
        if not key:
            return stock(manager, request_context)
        find = manager.connection_from_pool_key
        if getattr(find, "__func__", None) is _STOCK_FIND:
            try:  # each step is atomic, and a patched lock costs a tenth of a small request
                pools = manager.pools._container
                pools.move_to_end(key)
                return pools[key]
            except AttributeError, KeyError:
                pass
        return find(key, request_context=request_context)

    return connection_from_context


def _key_for(manager: Any, context: dict[str, Any]) -> object:
    """A key that may hold a password or a TLS context is remembered only by its own manager."""
    make_key = manager.key_fn_by_scheme[context["scheme"]]
    if make_key not in _STOCK_KEYS:
        return None
    if type(options := context.get("socket_options")) is list:  # as botocore gives them
        context = {**context, "socket_options": tuple(options)}
    public = _PUBLIC.issuperset(context)
    keys = _public_keys if public else vars(manager).setdefault("_greenpool_keys", {})
    if (key := keys.get(settings := tuple(context.items()))) is None:
        if len(keys) >= _MAX_KEYS:
            keys.clear()
        key = keys[settings] = make_key(context)
    return key


class PoolManager(urllib3.PoolManager):
    """``urllib3.PoolManager``. It also takes greenpool's options, by keyword."""

    connection_from_context = remembering_keys(urllib3.PoolManager.connection_from_context)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        #: The pools behind this manager.
        self.family = Family(take_options(kwargs))
        super().__init__(*args, **kwargs)

    def stats(self) -> Stats:
        """Return the sum over all origins."""
        return self.family.stats()

    def _new_pool(self, *args: Any, **kwargs: Any) -> Any:
        mend_early_imports()
        return adopt(super()._new_pool(*args, **kwargs), self.family)


class ProxyManager(PoolManager, urllib3.ProxyManager):
    """``urllib3.ProxyManager``. It also takes greenpool's options, by keyword."""
