"""Loans that go wrong: hung hooks, long holds, ended holders and dropped tokens."""

from collections.abc import Container
from types import SimpleNamespace
from typing import Any
from weakref import ref

from greenlet import greenlet

from greenpool.core.collector import follow_collections, is_kept_elsewhere, searcher
from greenpool.core.hooks import HookTimeout
from greenpool.core.options import Options
from greenpool.core.reporter import Reporter
from greenpool.core.state import ConnectionState
from greenpool.core.token import Loan
from greenpool.hubs import call_soon
from greenpool.locking import lock

#: How long a pool must have kept a caller waiting before it suspects a dropped token.
SUSPICIOUS_WAIT = 1.0

#: Stand in for greenlets that have ended, which a loan must not keep alive.
_RETURNED = SimpleNamespace(dead=True)
#: This one failed, and nothing but its traceback has the token.
_FAILED = SimpleNamespace(dead=True)


class Loans[RawT]:
    """Watches over the inventory's loans."""

    def __init__(self, out: dict[ref[Loan], ConnectionState[RawT]]) -> None:
        self._out = out
        #: For each cause of a search, when the newest loan at the time had begun.
        self._searches: dict[bool, float] = {}
        follow_collections()

    def current(self) -> list[tuple[Loan, ConnectionState[RawT]]]:
        return [(loan, state) for watch, state in dict(self._out).items() if (loan := watch())]

    def oldest(self) -> Loan | None:
        return next(iter(self._out))() if self._out else None

    def review(self, now: float, options: Options, reporter: Reporter) -> list[object]:
        """Look for hung hooks, long holds and ended holders: none needs a timer of its own.

        Return those holders. Dropping one can run any code, so it is left until after the lock.
        """
        ended: list[object] = []
        for loan, state in self.current():
            held, holder = now - loan.since, loan.holder
            if isinstance(holder, greenlet) and holder.dead:
                ended.append(holder)
                outcomes = getattr(holder, "exception", None), getattr(holder, "value", None)
                errors = [each for each in outcomes if isinstance(each, BaseException)]
                lost = errors and not is_kept_elsewhere(loan, errors[0])
                loan.holder = _FAILED if lost else _RETURNED
            elif loan.in_hook and held > options.connect_timeout:
                call_soon(state.hub, _interrupt, loan.watch, loan.since)
            if held > options.hold_warning and not (loan.in_hook or loan.warned):
                loan.warned = True
                # Without the source lines, which may spell out a password.
                stack = "\n".join(f"  {f.filename}:{f.lineno} in {f.name}" for f in loan.stack)
                message = "a connection has been held for %.1f s. It was borrowed at:\n%s"
                reporter.warn(message, held, stack)
        return ended

    def of_failed_holders(self) -> list[ref[Loan]]:
        """A greenlet that failed keeps its token in its traceback, for as long as it is kept."""
        return [loan.watch for loan, _ in self.current() if loan.holder is _FAILED]

    def search(self, now: float, waiting: Container[int], about_to_fail: bool) -> None:
        """Run the garbage collector if no loan is moving, and a token may have been dropped.

        That is done once on a sign of one, and once before a waiter fails.
        """
        with lock:
            newest = getattr(next(reversed(self._out))(), "since", now) if self._out else now
        if now - newest < SUSPICIOUS_WAIT or self._searches.get(about_to_fail) == newest:
            return
        due = about_to_fail or any(
            loan.holder is _RETURNED or id(loan.holder) in waiting for loan, _ in self.current()
        )
        if due and searcher.look_for_dropped_tokens():
            self._searches[about_to_fail] = newest

    def holders_on(self, hub: object) -> list[Any]:
        holders = [loan.holder for loan, state in self.current() if state.hub is hub]
        return [holder for holder in holders if holder is not None and not holder.dead]

    def disown(self, hub: object) -> None:
        """Have the loans of a hub that has ended restored as if by a stranger to them."""
        for loan, state in self.current():
            if state.hub is hub:
                loan.holder = _RETURNED


def _interrupt(watch: ref[Loan], since: float) -> None:
    loan = watch()
    if loan and loan.in_hook and loan.since == since and loan.holder and not loan.holder.dead:
        loan.holder.throw(HookTimeout("it hung for longer than connect_timeout"))
