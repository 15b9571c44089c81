"""The pools behind Django's connections, of which there is one per greenlet and alias."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured  # type: ignore[import-untyped]

from greenpool.core.uri_pool import URIPool
from greenpool.makers.dbapi import DBAPIMaker

_identity = itemgetter("NAME", "HOST", "PORT", "USER")


class Database:
    """The pool for one alias, under the settings that the alias had when it was made."""

    def __init__(self, wrapper: Any) -> None:
        self.alias = wrapper.alias
        self.settings = {
            name: dict(value) if isinstance(value, dict) else value
            for name, value in wrapper.settings_dict.items()
        }
        #: What Django finds out while it connects, kept so that borrowers need not ask again.
        self.facts: dict[str, Any] = {}
        try:
            self.pool = self._make_pool(
                wrapper.vendor, _opener(type(wrapper), self.settings, self.alias, self.facts)
            )
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"DATABASES[{self.alias!r}]['POOL']: {error}") from error

    def _make_pool(self, vendor: str, connect: Callable[[], Any]) -> URIPool[Any]:
        settings = self.settings
        options = {"name": self.alias, **(settings.get("POOL") or {})}
        if (seconds := float(settings["OPTIONS"].get("connect_timeout") or 0)) > 0:
            # The driver allows that long for each host, and must get as far as the last.
            hosts = str(settings["HOST"] or settings["OPTIONS"].get("host", "")).split(",")
            options.setdefault("connect_timeout", seconds * len(hosts))
        read_timeout = options.pop("read_timeout", None)
        maker = DBAPIMaker(connect, read_timeout=math.inf if read_timeout is None else read_timeout)
        address = ":".join(str(settings[part]) for part in ("HOST", "PORT") if settings[part])
        return URIPool(f"{vendor}://{address}/{settings['NAME']}", maker, **options)


def _opener(kind: Any, settings: Any, alias: str, facts: dict[str, Any]) -> Callable[[], Any]:
    def connect() -> Any:
        """Have a wrapper of the same class connect as Django would, and take its connection."""
        wrapper = kind(settings, alias)
        wrapper.pooled = False
        wrapper.health_check_done = True
        wrapper.connection = raw = wrapper.get_new_connection(wrapper.get_connection_params())
        try:
            wrapper.set_autocommit(settings["AUTOCOMMIT"])
            wrapper.init_connection_state()
            facts.update({name: getattr(wrapper, name) for name in wrapper.shared_facts})
        except BaseException:
            raw.close()
            raise
        finally:
            wrapper.connection = None
        return raw

    return connect


_databases: dict[object, Database] = {}


def database_for(wrapper: Any) -> Database:
    """Return the pool for ``wrapper``'s settings, which the test runner and others change."""
    settings = wrapper.settings_dict
    key = (wrapper.alias, _identity(settings), wrapper.timezone_name)
    database = _databases.get(key)
    if database is None or database.pool.closed or database.settings != settings:
        fresh = Database(wrapper)
        # Another thread may have got there first. A replaced pool closes when it is collected.
        if _databases.get(key) is database:
            _databases[key] = fresh
        return _databases.get(key, fresh)
    return database


def close_pools(wrapper: Any) -> None:
    """Close the alias's pools, and any other on its database, as a test mirror's is. May yield."""
    place = _identity(wrapper.settings_dict)[:3]
    for key, database in list(_databases.items()):
        if database.alias == wrapper.alias or _identity(database.settings)[:3] == place:
            _databases.pop(key, None)
            database.pool.close()
