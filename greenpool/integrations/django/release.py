"""``POOL["release"] = "transaction"``: holding a connection only while it is needed."""

import re
from functools import cache
from typing import Any
from weakref import WeakSet

import gevent

from greenpool.integrations.django.wrapper import PooledWrapper

#: Blanks, brackets and comments, which may come before a statement's first word.
_PREAMBLE = re.compile(r"\s+|\(|--[^\n]*|#[^\n]*|/\*M?!\d*|/\*.*?(?:\*/|\Z)", re.S)


class SessionChanges:
    """Recognizes SQL that visibly changes a session. To say so wrongly only keeps a connection.

    ``starts`` is a pattern for the start of such a statement, and ``marks`` may stand anywhere.
    """

    def __init__(self, starts: str, *marks: str) -> None:
        self._starts = re.compile(rf"(?:{starts})\b")
        self._marks = marks

    def are_in(self, sql: object) -> bool:
        if not isinstance(sql, str):
            return True
        text = sql.lower()
        if any(mark in text for mark in self._marks):
            return True
        start = 0
        while True:
            while skipped := _PREAMBLE.match(text, start):
                start = skipped.end()
            if self._starts.match(text, start):
                return True
            if not (start := text.find(";", start) + 1):
                return False


class ReleasingWrapper(PooledWrapper):
    """If the settings ask for it, restores as each query or transaction ends."""

    session_changes: SessionChanges

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The loan has a session that later queries may count on, so it lasts until ``close``.
        self._pinned = False
        self._open_cursors: WeakSet[Any] | None = None

    def connect(self) -> None:
        self._pinned = False
        self._open_cursors = WeakSet() if self._releases() else None
        super().connect()

    def get_autocommit(self) -> bool:
        if self.connection is None and self._releases() and self._would_autocommit():
            return True  # Django would borrow just to answer
        return bool(super().get_autocommit())

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        super().set_autocommit(autocommit, *args, **kwargs)
        self.release_if_unused()

    def run_and_clear_commit_hooks(self) -> None:
        """The hooks are where slow calls are meant to go, so they run with no connection held."""
        hooks = self.run_on_commit  # type: ignore[has-type]
        self.release_if_unused()
        self.run_on_commit = hooks
        super().run_and_clear_commit_hooks()

    def make_cursor(self, cursor: Any) -> Any:
        return self._follow(super().make_cursor(cursor))

    def make_debug_cursor(self, cursor: Any) -> Any:
        return self._follow(super().make_debug_cursor(cursor))

    def pin(self) -> None:
        """Keep the connection until the request ends."""
        self._pinned = True

    def cursor_closed(self, cursor: Any) -> None:
        """May yield. The collector, which may run anywhere, has taken its cursors off the list."""
        if self._open_cursors and cursor in self._open_cursors:
            self._open_cursors.discard(cursor)
            self.release_if_unused()

    def release_if_unused(self) -> None:
        """May yield."""
        if (
            self._open_cursors is not None
            and not (self._open_cursors or self._pinned or self._connecting or self.in_atomic_block)
            and self.autocommit
            and self._holder is gevent.getcurrent()
        ):
            self.close()

    def _releases(self) -> bool:
        return (
            self.pooled and (self.settings_dict.get("POOL") or {}).get("release") == "transaction"
        )

    def _follow(self, wrapped: Any) -> Any:
        if self._open_cursors is not None:
            wrapped.__class__ = _followed(wrapped.__class__)
            self._open_cursors.add(wrapped)
        return wrapped


@cache
def _followed(kind: Any) -> type:
    """Extend whichever cursor wrapper Django, or a debugging tool, has chosen."""

    class Followed(kind):  # type: ignore[misc]
        def execute(self, sql: Any, *args: Any, **kwargs: Any) -> Any:
            if self.db.session_changes.are_in(sql):
                self.db.pin()
            return super().execute(sql, *args, **kwargs)

        def executemany(self, sql: Any, *args: Any, **kwargs: Any) -> Any:
            if self.db.session_changes.are_in(sql):
                self.db.pin()
            return super().executemany(sql, *args, **kwargs)

        def callproc(self, *args: Any, **kwargs: Any) -> Any:
            self.db.pin()
            return super().callproc(*args, **kwargs)

        def close(self) -> None:
            try:
                self.cursor.close()
            finally:
                self.db.cursor_closed(self)

    return Followed
