"""The pool's dealings with Python's garbage collector."""

from __future__ import annotations

import gc
import math
from functools import partial
from operator import methodcaller
from time import monotonic


class _Running(list[bool]):
    """Not empty while a collection runs. Reading the attribute of a phase enters that phase."""

    start = property(methodcaller("append", True))
    stop = property(list.clear)


#: While this is true, the caller may be a finalizer that has cut into any other code.
collecting = _Running()

# It is all C, because a callback in Python would swallow any Ctrl-C that came during a collection.
_enter_phase = partial(getattr, collecting)


def follow_collections() -> None:
    """Keep ``collecting`` up to date from now on."""
    if _enter_phase not in gc.callbacks:
        gc.callbacks.append(_enter_phase)


class Searcher:
    """Finds tokens that were dropped inside reference cycles.

    A program that is stalled on its pool allocates nothing, so Python's collector would never
    run. This runs it, for at most a hundredth of the process's time.
    """

    _not_before = -math.inf

    def look_for_dropped_tokens(self) -> bool:
        """False: not now."""
        started = monotonic()
        if not gc.isenabled() or started < self._not_before:
            return False
        gc.collect()
        self._not_before = started + max((monotonic() - started) * 100, 1.0)
        return True


searcher = Searcher()
