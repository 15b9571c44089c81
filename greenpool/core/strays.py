"""Loans that were dropped, or were restored where they could not be ended."""

from __future__ import annotations

import logging
from collections import defaultdict
from copy import copy
from time import monotonic
from typing import TYPE_CHECKING, Generic
from weakref import ref

from greenpool.core.commons import log
from greenpool.core.connection import RawT
from greenpool.core.hubs import log_soon, post, weakly
from greenpool.core.state import ConnectionState
from greenpool.core.token import Loan, Token

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool


class Strays(Generic[RawT]):
    """Holds such loans until their own hub ends them, or one that needs their slots does."""

    def __init__(self, local: LocalPool[RawT]) -> None:
        self._local = local
        #: Each loan's key and, unless it was dropped, its token and the error that ended it.
        self._queue: list[tuple[ref[Loan], Token[RawT] | None, BaseException | None]] = []

    def add(
        self, watch: ref[Loan], token: Token[RawT] | None = None, error: BaseException | None = None
    ) -> None:
        """Called as a finalizer, so on any thread and in the middle of anything."""
        self._queue.append((watch, token, error))
        post(self._local.hub, weakly(self._collect))

    def send_home(self, token: Token[RawT], loan: Loan, error: BaseException | None = None) -> None:
        """Take a loan that was restored on another thread, in the hub or by a finalizer."""
        loan.holder = None
        twin = copy(token)  # the caller's own stays restored
        twin._loan = loan
        self.add(loan.watch, twin, error)

    def settle_one(self, reason: str) -> bool:
        """Free a connection whose every loan is a stray. May yield. Safe from any thread."""
        out = self._local.loans.out
        by_state: dict[ConnectionState[RawT], dict[ref[Loan], bool]] = defaultdict(dict)
        for watch, token, _ in list(self._queue):
            if (state := out.get(watch)) is not None:
                by_state[state][watch] = token is None
        for state, strays in by_state.items():
            if len(strays) == state.borrowers:
                for watch, dropped in strays.items():
                    if out.pop(watch, None) is not None and dropped:
                        self._report_drop()
                if any(strays.values()):
                    self._abandon(state)
                else:
                    state.expire(reason)
                    self._local.remove(state)
                return True
        return False

    def _collect(self) -> None:
        local = self._local
        while self._queue:
            watch, token, error = self._queue.pop(0)
            if token is not None:
                local.commons.spawn(local.loans.end, token, error, True)
            elif (state := local.loans.out.pop(watch, None)) is not None:
                self._report_drop()
                if state.multiplexed:
                    local.release(state, monotonic())
                else:
                    self._abandon(state)

    def _report_drop(self) -> None:
        commons = self._local.commons
        commons.counters.add("reclaimed")
        commons.emit("reclaimed", 0.0)
        message = "%s: a token was dropped without being restored; its slot was reclaimed"
        log_soon(log, logging.WARNING, message, commons.label)

    def _abandon(self, state: ConnectionState[RawT]) -> None:
        """Free the slot but close nothing: someone may still be using the raw object."""
        state.expire("token dropped")
        self._local.remove(state, close=False)
