"""A pool's condition, in words."""

from __future__ import annotations

import os
from collections import defaultdict
from time import monotonic
from typing import TYPE_CHECKING, Any

from greenpool.core.connection import address_of
from greenpool.core.redact import printable

if TYPE_CHECKING:
    from greenpool.core.commons import Commons
    from greenpool.core.token import Loan

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = f"{os.sep}site-packages{os.sep}"


def outlook(commons: Commons[Any]) -> str:
    """Return what an error should say about the pool: its counts, and the likely causes."""
    parts = [_counts(commons)]
    # Each hub's loans are in order, so only the first of each is looked at.
    firsts = (part.loans.oldest() for part in commons.parts)
    oldest = min(filter(None, firsts), key=lambda loan: loan.since, default=None)
    if oldest is not None:
        parts.append(f"oldest loan: {_loan(oldest)}")
    if commons.last_connect_error:
        parts.append(f"last connect error: {commons.last_connect_error}")
    return f"({'; '.join(parts)})"


def describe(commons: Commons[Any]) -> str:
    """Return a picture of the pool: every connection, loan, connect and the queue."""
    now = monotonic()
    lines = [f"{commons.label}: {'closed, ' if commons.closed else ''}{_counts(commons)}"]
    for part in commons.parts:
        loans = defaultdict(list)
        for loan, state in part.loans.current():
            loans[state].append(loan)
        for state in list(part.states):
            address = address_of(state.connection)
            lines.append(
                f"  {state.state.name}, age {now - state.created_at:.1f} s"
                + (f", local address {address}" if address else "")
                + ("" if state.borrowers else f", idle for {now - state.idle_since:.1f} s")
                + (f", retired: {state.reason}" if state.reason else "")
            )
            lines += (f"    {_loan(loan)}" for loan in loans[state])
        lines += (
            f"  connecting for {now - a.started:.1f} s" for a in list(part.connector.attempts)
        )
        if waiters := list(part.queue.waiters):
            lines.append(
                f"  queue: {len(waiters)} waiting, the oldest for {now - waiters[0].since:.1f} s"
            )
    if late := len(commons.leak_set.attempts):
        lines.append(f"  late connects still running: {late}")
    if commons.last_connect_error:
        lines.append(f"  last connect error: {commons.last_connect_error}")
    return "\n".join(lines)


def _counts(commons: Commons[Any]) -> str:
    stats = commons.stats()
    return (
        f"size {stats.size}/{commons.slots.size}, idle {stats.idle}, borrowed {stats.borrowed},"
        f" waiting {stats.waiting}, connecting {stats.connecting}"
    )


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
