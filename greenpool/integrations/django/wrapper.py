"""Makes one of Django's ``DatabaseWrapper`` classes borrow and restore."""

from contextlib import suppress
from typing import Any

import gevent
from django.core.exceptions import ImproperlyConfigured  # type: ignore[import-untyped]
from django.db.backends.base.base import (  # type: ignore[import-untyped]
    NO_DB_ALIAS,
    BaseDatabaseWrapper,
)

from greenpool.core.errors import PoolClosed, PoolError
from greenpool.core.uri_pool import URIPool
from greenpool.forking import on_fork
from greenpool.hubs import spawn
from greenpool.integrations._databases import driver_error
from greenpool.integrations.django.databases import databases
from greenpool.integrations.django.loan import GreenletLoan
from greenpool.wire.private.django import BACKENDS

BACKENDS.require()


class PooledWrapper(BaseDatabaseWrapper):  # type: ignore[misc]
    """Goes before a backend's own wrapper among the bases."""

    #: Attributes that Django sets while connecting, which each borrower is given.
    shared_facts: tuple[str, ...] = ()
    connection: Any
    autocommit: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: False for the wrappers that open the pool's connections, or create and drop databases.
        self.pooled = self.alias != NO_DB_ALIAS
        self._loan: GreenletLoan | None = None
        #: The greenlet that has the loan, or is waiting for it. A shared wrapper's has none.
        self._holder: Any = None
        #: Inside ``connect``, and inside the part of it that comes before the loan.
        self._connecting = self._borrowing = False
        #: The loan ended where ``close`` could not be called.
        self._close_is_due = False
        on_fork(self, PooledWrapper._drop_loan)

    @property
    def uri_pool(self) -> URIPool[Any]:
        """The pool underneath, for ``stats()``, ``describe()``, ``warm()`` and ``resize()``."""
        return databases.find(self).pool

    def check_settings(self) -> None:
        super().check_settings()
        if self.settings_dict["OPTIONS"].get("pool"):
            raise ImproperlyConfigured(
                f"DATABASES[{self.alias!r}]: OPTIONS['pool'] is for Django's own pool. Remove it,"
                " and put greenpool's options in 'POOL', beside 'ENGINE'."
            )

    def connect(self) -> None:
        """Borrow. Yields if no connection is ready."""
        self._connecting = self._borrowing = self.pooled
        self._close_is_due = False
        try:
            super().connect()
        finally:
            self._connecting = self._borrowing = False

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """Called by anyone but ``connect``, it opens one that is the caller's to close."""
        if not self._borrowing:
            return super().get_new_connection(conn_params)
        self._borrowing = False
        self._close()
        self._holder = None if self.allow_thread_sharing else gevent.getcurrent()
        try:
            return self._borrow()
        except BaseException as error:
            self._holder = None
            if isinstance(error, PoolError):
                raise driver_error(error, self.Database.OperationalError) from error
            raise

    def init_connection_state(self) -> None:
        if not self._connecting:  # a borrowed connection has been through this
            super().init_connection_state()

    def ensure_connection(self) -> None:
        holder = self._holder
        if not (holder is None or holder is gevent.getcurrent() or self.allow_thread_sharing):
            self.validate_thread_sharing()
            if not holder.dead:
                raise ImproperlyConfigured(
                    f"Two greenlets are using one connection to the database {self.alias!r}. For"
                    " each to get its own, call gevent.monkey.patch_all() before Django is"
                    " imported, and do not pass connections between greenlets."
                )
            self._holder_ended()
        # Never in a transaction, whose later writes would be committed without its earlier ones.
        if self._close_is_due or (self.autocommit and self._has_hung_up()):
            self._close_is_due = False
            self.close()  # a subclass may be remembering something about the session
        super().ensure_connection()

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        # A failed ``atomic`` ends here. To borrow now would hold up its error, or replace it.
        is_gone = self.connection is None or self._has_hung_up()
        if is_gone and autocommit and self._would_autocommit():
            self.close()
            self.autocommit = True
        else:
            super().set_autocommit(autocommit, *args, **kwargs)

    def close_if_unusable_or_obsolete(self) -> None:
        """Restore at each end of a request. Age and health are the pool's to judge."""
        if self.connection is not None:
            self.close()

    def is_usable(self) -> bool:
        return self.connection is not None and bool(super().is_usable())

    def close_pool(self) -> None:
        """Close the pool. The next query starts a new one. May yield."""
        if self.pooled:
            databases.close(self)

    def _borrow(self) -> Any:
        while True:
            database = databases.find(self)
            with suppress(PoolClosed):  # the settings changed while this caller was waiting
                self._loan = GreenletLoan(database.pool, self._holder_ended)
                break
        if self._holder is None:
            self._loan.stop_watching()
        self.__dict__.update(database.facts)
        return self._loan.token.raw

    def _close(self) -> None:
        if not self.pooled:
            super()._close()
        elif (loan := self._take_loan()) is not None:
            # Inside ``atomic``, Django goes on holding the connection that it has closed.
            if not self.in_atomic_block:
                self.connection = None
            loan.end(discard=self._has_open_cursor() or self.in_atomic_block)

    def _has_open_cursor(self) -> bool:
        """Say whether a cursor that lives on the server would outlast the loan."""
        return False

    def _has_hung_up(self) -> bool:
        """Say whether the driver has closed it, which it never does without raising."""
        return self._loan is not None and self._loan.token.connection.fileno() is None

    def _would_autocommit(self) -> bool:
        """Say whether the next query would borrow a connection that is set to autocommit."""
        return bool(self.pooled and self.settings_dict["AUTOCOMMIT"] and not self.in_atomic_block)

    def _holder_ended(self) -> None:
        """Never yields, since it runs in the hub."""
        if self._loan is not None and self.allow_thread_sharing:  # it lasts until it is closed
            self._holder = None
            self._loan.stop_watching()
        elif (loan := self._take_loan()) is not None:
            self.connection, self._close_is_due = None, True
            spawn(loan.end, self._has_open_cursor())

    def _drop_loan(self) -> None:
        """In a forked child. A transaction must not go on with another connection."""
        if self._take_loan() is not None and self.autocommit:
            self.connection, self._close_is_due = None, True

    def _take_loan(self) -> GreenletLoan | None:
        loan, self._loan, self._holder = self._loan, None, None
        if loan is not None:
            loan.stop_watching()
        return loan
