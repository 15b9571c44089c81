"""A pool's condition, in words."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

from greenpool.core.connect_policy import Attempt
from greenpool.core.connection import address_of
from greenpool.core.loans import Loans
from greenpool.core.redact import printable
from greenpool.core.state import ConnectionState
from greenpool.core.stats import Stats
from greenpool.core.token import Loan
from greenpool.core.waiters import WaitQueue

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}"


def counts(stats: Stats, max_size: float) -> str:
    return (
        f"size {stats.size}/{max_size}, idle {stats.idle}, borrowed {stats.borrowed},"
        f" waiting {stats.waiting}, connecting {stats.connecting}"
    )


def likely_causes(oldest: Loan | None, last_connect_error: str | None) -> Iterator[str]:
    if oldest is not None:
        yield f"oldest loan: {_loan(oldest)}"
    if last_connect_error:
        yield f"last connect error: {last_connect_error}"


def connection_lines(states: Iterable[ConnectionState[Any]], loans: Loans[Any]) -> Iterator[str]:
    now = monotonic()
    loans_of = defaultdict(list)
    for loan, state in loans.current():
        loans_of[state].append(loan)
    for state in states:
        address = address_of(state.connection)
        yield (
            f"{state.state.name}, age {now - state.created_at:.1f} s"
            + (f", local address {address}" if address else "")
            + ("" if state.borrowers else f", idle for {now - state.idle_since:.1f} s")
            + (f", retired: {state.reason}" if state.reason else "")
        )
        yield from (f"  {_loan(loan)}" for loan in loans_of[state])


def waiting_lines(attempts: Iterable[Attempt], queue: WaitQueue, late: int) -> Iterator[str]:
    now = monotonic()
    yield from (f"connecting for {now - attempt.started:.1f} s" for attempt in attempts)
    if queue.count:
        yield f"queue: {queue.count} waiting, the oldest for {now - queue.oldest.since:.1f} s"
    if queue.passed_over:
        yield f"overloaded: {len(queue.passed_over)} passed over, as unlikely to finish in time"
    if late:
        yield f"late connects still running: {late}"


def _loan(loan: Loan) -> str:
    text = f"held for {monotonic() - loan.since:.1f} s by {_name(loan.holder)}"
    # The innermost line of the program's own code, or failing that of anyone's but ours.
    frames = [f for f in loan.stack if not f.filename.startswith(_PACKAGE)]
    frames = [f for f in frames if _INSTALLED not in f.filename and f.filename[:1] != "<"] or frames
    if frames:
        text += f", borrowed at {frames[-1].filename}:{frames[-1].lineno} in {frames[-1].name}"
    return text


def _name(greenlet: Any) -> str:
    """Not its repr, which shows its arguments, and those may be secret."""
    if greenlet is None or greenlet.dead:
        return "a greenlet that has ended"
    if greenlet.parent is None:
        return "the main greenlet"
    return printable(str(getattr(greenlet, "name", None) or f"greenlet {id(greenlet):#x}"))
