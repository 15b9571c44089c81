"""The loans that are out, and how each one ends."""

from __future__ import annotations

import logging
import math
import sys
import traceback
from collections.abc import Callable
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Generic
from weakref import ref

from gevent import get_hub, getcurrent

from greenpool.core.collector import collecting, follow_collections
from greenpool.core.commons import log
from greenpool.core.connection import RawT
from greenpool.core.hubs import log_soon
from greenpool.core.state import ConnectionState
from greenpool.core.strays import Strays
from greenpool.core.token import Loan, Token

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool

current_error: Callable[[], BaseException | None]
if sys.version_info >= (3, 11):
    current_error = sys.exception
else:

    def current_error() -> BaseException | None:
        return sys.exc_info()[1]


class HookTimeout(BaseException):
    """Thrown into a hook that has hung. Not an ``Exception``, so that it is not swallowed."""


class Loans(Generic[RawT]):
    """The tokens that are out on one hub."""

    def __init__(self, local: LocalPool[RawT]) -> None:
        self._local = local
        self._commons = commons = local.commons
        self.observed = bool(commons.options.listener or commons.options.hold_warning < math.inf)
        #: Weak, so that a dropped token is noticed.
        self.out: dict[ref[Loan], ConnectionState[RawT]] = {}
        self.strays = Strays(local)
        #: Loans begun since the housekeeper last looked.
        self.count = 0
        #: Records of ended loans, for ``borrow`` to use again.
        self.spares: list[Loan] = []
        follow_collections()

    def observe(self, loan: Loan, waited: float) -> None:
        """Note a new loan for the listener and for ``hold_warning``."""
        self._commons.emit("borrowed", waited)
        if self._commons.options.hold_warning < math.inf:
            frames = traceback.walk_stack(sys._getframe(1))
            loan.stack = traceback.StackSummary.extract(frames, lookup_lines=False)[::-1]
            loan.warned = False

    def abort(self, loan: Loan, reason: str) -> None:
        """Undo a loan that could not begin."""
        loan.holder = None
        if (state := self.out.pop(loan.watch, None)) is not None:
            state.expire(reason)
            self._local.release(state, monotonic())

    def end(self, token: Token[RawT], error: BaseException | None, stray: bool = False) -> None:
        """Reset the connection and release it. May yield, if ``reset`` or ``close`` does."""
        loan = token._loan
        if loan is None:
            return
        token._loan = token._handling = None
        # A cleared reference means that the collector is finalizing the token's owner, at some
        # arbitrary point in the program. The loan is among the strays already.
        watch = loan.watch
        if watch() is None:
            return
        if (collecting or loan.holder is not getcurrent()) and not self._take_over(
            token, loan, error, stray
        ):
            return
        state = token._state
        now = monotonic()
        if self.observed:
            self._commons.emit("restored", now - loan.since)
        loan.in_hook = True
        loan.since = now
        try:
            if not state.connection.reset(token._raw, error):
                state.expire("not reusable" if error is None else "interrupted")
        except (Exception, HookTimeout) as failure:
            state.expire(self._local.blame("reset()", failure))
        except BaseException:
            state.expire("interrupted")
            raise
        finally:
            loan.holder = None
            if self.out.pop(watch, None) is not None:
                self.spares.append(loan)
                self._local.release(state, now)
            del loan  # or a traceback could keep it alive when its next token is dropped
        # Closing here, and not only in the background, frees the slot even if this thread never
        # runs its hub again.
        if state.reason is not None:
            self._local.close_now(state)

    def current(self) -> list[tuple[Loan, ConnectionState[RawT]]]:
        """Return the loans that are out, oldest first. Safe from any thread."""
        return [(loan, state) for watch, state in self.out.copy().items() if (loan := watch())]

    def oldest(self) -> Loan | None:
        """Safe from any thread."""
        return next((watch() for watch in list(islice(self.out, 1))), None)

    def review(self, now: float) -> None:
        """Look for hung hooks, long holds and dead holders: none needs a timer of its own."""
        options = self._commons.options
        for loan, _ in self.current():
            held = now - loan.since
            if loan.holder is not None and loan.holder.dead:
                _unpin(loan)
            if loan.in_hook:
                if held > options.connect_timeout:
                    self._local.hub.loop.run_callback(_interrupt, loan.watch, loan.since)
            elif held > options.hold_warning and not loan.warned:
                loan.warned = True
                message = "%s: a connection has been held for %.1f s. It was borrowed at:\n%s"
                # Without the source lines, which may spell out a password.
                stack = "\n".join(f"  {f.filename}:{f.lineno} in {f.name}" for f in loan.stack)
                log_soon(log, logging.WARNING, message, self._commons.label, held, stack)

    def inherit(self) -> None:
        """In a forked child: the loans are the parent's to end."""
        for loan, _ in self.current():
            loan.holder = None
        self.out.clear()
        collecting.clear()  # a thread that was collecting is not here to finish

    def _take_over(
        self, token: Token[RawT], loan: Loan, error: BaseException | None, stray: bool
    ) -> bool:
        """Make this greenlet the holder of the loan. False: it cannot end the loan."""
        if loan.watch not in self.out:  # it was inherited, or another thread has settled it
            return False
        hub = self._local.hub
        if hub is not get_hub():
            token._state.expire("restored on another thread")  # which may have used it too
        elif stray or not (collecting or hub is getcurrent()):  # neither of which may yield
            loan.holder = getcurrent()
            return True
        self.strays.send_home(token, loan, error)
        return False


def _interrupt(watch: ref[Loan], since: float) -> None:
    loan = watch()
    if loan and loan.holder and loan.in_hook and loan.since == since:
        loan.holder.throw(HookTimeout("it hung for longer than connect_timeout"))


def _unpin(loan: Loan) -> None:
    """Free a token that only a dead greenlet's traceback holds. One handed on stays alive."""
    greenlet, loan.holder = loan.holder, None
    for outcome in (getattr(greenlet, "exception", None), getattr(greenlet, "value", None)):
        if isinstance(outcome, BaseException):
            traceback.clear_frames(outcome.__traceback__)
