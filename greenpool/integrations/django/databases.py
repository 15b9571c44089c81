"""The pools behind Django's connections, of which there is one per greenlet and alias."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured  # type: ignore[import-untyped]
from django.db import connections  # type: ignore[import-untyped]

from greenpool.core.uri_pool import URIPool
from greenpool.integrations._databases import describe_place, time_to_try_every_host
from greenpool.locking import lock
from greenpool.makers.dbapi import DBAPIMaker

# Other settings, such as the schema that django-tenants keeps among them, change from one request
# to the next and have no bearing on a connection.
_for_connecting = itemgetter("HOST", "PORT", "USER", "PASSWORD", "OPTIONS", "AUTOCOMMIT")
_place = itemgetter("NAME", "HOST", "PORT")


class _Maker(DBAPIMaker[Any]):
    guard_writes = False  # in Django, closing is one of the ways to roll back


class Database:
    """The pool for one alias, under the settings that the alias had when it was made."""

    def __init__(self, wrapper: Any) -> None:
        self.alias = wrapper.alias
        #: The dictionary that the settings came from, which may have changed since.
        self.source = wrapper.settings_dict
        self.is_the_projects = self.source is connections.settings.get(self.alias)
        self.settings = {k: dict(v) if isinstance(v, dict) else v for k, v in self.source.items()}
        self.key = _key(wrapper, self.settings)
        #: What Django finds out while it connects, kept so that borrowers need not ask again.
        self.facts: dict[str, Any] = {}
        try:
            self.pool = self._make_pool(
                wrapper.vendor, _opener(type(wrapper), self.settings, self.alias, self.facts)
            )
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"DATABASES[{self.alias!r}]['POOL']: {error}") from error

    def supersedes(self, older: Database) -> bool:
        """Say whether the settings were changed, as opposed to copied for a second connection."""
        same_source = self.source is older.source or (
            self.is_the_projects and older.is_the_projects
        )
        return same_source and self.key[0] is older.key[0]

    def is_needed(self) -> bool:
        """A copy's pool is forgotten once it is empty, or copies could pile up without end."""
        stats = self.pool.stats()
        is_spent = stats.created and not (stats.size or stats.waiting or self.is_the_projects)
        return not (self.pool.closed or is_spent)

    def _make_pool(self, vendor: str, connect: Callable[[], Any]) -> URIPool[Any]:
        settings = self.settings
        options = {"name": self.alias, **(settings.get("POOL") or {})}
        host = settings["HOST"] or settings["OPTIONS"].get("host")
        if seconds := time_to_try_every_host({**settings["OPTIONS"], "host": host}):
            options.setdefault("connect_timeout", seconds)
        if (release := options.pop("release", "request")) not in ("request", "transaction"):
            raise ValueError(f"release must be 'request' or 'transaction', not {release!r}")
        read_timeout = options.pop("read_timeout", None)
        maker = _Maker(
            connect,
            read_timeout=math.inf if read_timeout is None else read_timeout,
            reset_session=options.pop("reset_session", True),
        )
        origin = describe_place(vendor, settings["HOST"], settings["PORT"], settings["NAME"])
        return URIPool(origin, maker, **options)


def _key(wrapper: Any, settings: Any) -> tuple[object, ...]:
    return type(wrapper), wrapper.timezone_name, settings.get("POOL"), _for_connecting(settings)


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


class Databases:
    """Every pool that Django has in this process."""

    def __init__(self) -> None:
        #: By alias and database name. The rest of the key holds dictionaries, so it is searched.
        self._all: dict[tuple[str, Any], tuple[Database, ...]] = {}

    def find(self, wrapper: Any) -> Database:
        """Return the pool for ``wrapper``'s settings. May yield, if they have changed."""
        settings = wrapper.settings_dict
        name, key = (wrapper.alias, settings["NAME"]), _key(wrapper, settings)
        for database in self._all.get(name, ()):
            if database.key == key and not database.pool.closed:
                return database
        new = Database(wrapper)
        with lock:
            older = self._all.get(name, ())
            if any(each.key == key and not each.pool.closed for each in older):
                return self.find(wrapper)  # another thread got there first
            kept = [each for each in older if each.is_needed() and not new.supersedes(each)]
            self._all[name] = (new, *kept)
        for database in filter(new.supersedes, older):
            database.pool.close()
        return new

    def close(self, wrapper: Any) -> None:
        """Close the alias's pools, and any other on its database, such as a mirror's. May yield."""
        place = _place(wrapper.settings_dict)
        for database in [each for group in list(self._all.values()) for each in group]:
            if database.alias == wrapper.alias or _place(database.settings) == place:
                database.pool.close()


databases = Databases()
