"""The pool's dealings with Python's garbage collector."""

import gc
import math
import sys
from collections import Counter
from functools import partial
from itertools import islice
from time import monotonic
from types import FrameType, FunctionType, ModuleType, TracebackType

from greenpool.locking import lock
from greenpool.threads import native_ident

#: How many objects ``is_kept_elsewhere`` looks into.
REACH = 2000

#: The thread that is collecting, if any is.
collecting: list[int] = []


class _Phases:
    """Reading the attribute of a phase enters that phase."""

    start = property(partial(next, map(collecting.append, iter(native_ident, None))))
    stop = property(partial(next, iter(collecting.clear, True)))


# It is all C, because a callback in Python would swallow any Ctrl-C that came during a collection.
_enter_phase = partial(getattr, _Phases())


def follow_collections() -> None:
    """Keep ``collecting`` up to date from now on."""
    if _enter_phase not in gc.callbacks:
        gc.callbacks.append(_enter_phase)


def has_cut_in() -> bool:
    """Say whether the caller is a finalizer or signal handler that must not yield or change a pool.

    It has cut into a pool's bookkeeping, or during a collection into any code at all.
    """
    return lock._is_owned() or native_ident() in collecting


def is_kept_elsewhere(target: object, error: BaseException) -> bool:
    """Say whether ``target`` would live on without ``error`` and its traceback.

    The method is the collector's own: whatever has more references than can be found from
    ``error`` is held from outside, and so is all that it leads to.
    """
    found: list[object] = [error]
    references = Counter([id(error)])
    parts: dict[int, list[int]] = {}
    for thing in islice(found, REACH):
        parts[id(thing)] = []
        for part in filter(gc.is_tracked, gc.get_referents(thing)):
            if not issubclass(type(part), (type, ModuleType, FunctionType)):
                parts[id(thing)].append(id(part))
                references[id(part)] += 1
                found += [part] if references[id(part)] == 1 else []
    if id(target) not in references:
        return len(found) <= REACH
    thing = part = found[0] = object()  # which shows how many references the counting itself adds
    del thing, part
    counts = list(map(sys.getrefcount, found))
    kept = []
    for key, kind, count in zip(map(id, found), map(type, found), counts, strict=True):
        if issubclass(kind, (BaseException, TracebackType, FrameType)):
            parts.pop(key, None)
        elif count - counts[0] > references[key] and key != id(target):
            kept.append(key)
    parts.pop(id(error))
    for key in kept:
        kept += parts.pop(key, ())
    return id(target) in kept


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
