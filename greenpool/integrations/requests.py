"""requests on greenpool."""

import sys
from typing import Any

from greenpool.core.stats import Stats
from greenpool.integrations import needs
from greenpool.integrations.urllib3.family import Family
from greenpool.integrations.urllib3.managers import adopt_manager, take_options

with needs("requests", extra="requests"):
    from requests.adapters import HTTPAdapter

__all__ = ["Adapter"]


class Adapter(HTTPAdapter):
    """``requests.adapters.HTTPAdapter``. It also takes greenpool's options, by keyword."""

    _shared_idle = 0.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = take_options(kwargs)
        #: The pools behind this adapter.
        self.family = Family(self._options)
        super().__init__(*args, **kwargs)

    def stats(self) -> Stats:
        """Return the sum over all origins and proxies."""
        return self.family.stats()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        adopt_manager(self.poolmanager, self.family)

    def proxy_manager_for(self, proxy: str, **proxy_kwargs: Any) -> Any:
        is_new = proxy not in self.proxy_manager
        manager = super().proxy_manager_for(proxy, **proxy_kwargs)
        if is_new:
            adopt_manager(manager, self.family, self._shared_idle)
        return manager

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_options": getattr(self, "_options", {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.family = Family(state["_options"])
        super().__setstate__(state)


class SharingSessions:
    """Stands for ``requests.sessions`` inside ``requests.get`` and its kin.

    Each call still has a Session, an adapter and a urllib3 pool of its own, so it shares
    nothing but the connections underneath.
    """

    def __init__(self, module: Any, family: Family, shared_idle: float) -> None:
        self._module = module
        self._family = family
        self._shared_idle = shared_idle

    def __getattr__(self, name: str) -> Any:
        # Anyone else gets the real class, and may mock its methods.
        if name == "Session" and sys._getframe(1).f_globals.get("__name__") == "requests.api":
            return self._new_session
        return getattr(self._module, name)

    def _new_session(self) -> Any:
        session = self._module.Session()
        adapters = getattr(session, "adapters", None)
        for adapter in adapters.values() if isinstance(adapters, dict) else ():
            if type(adapter) is HTTPAdapter:
                adopt_manager(adapter.poolmanager, self._family, self._shared_idle)
                vars(adapter).update(family=self._family, _shared_idle=self._shared_idle)
                adapter.__class__ = Adapter
        return session
