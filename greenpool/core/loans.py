"""The beginning and end of each loan, including those that their holders never end."""

from __future__ import annotations

import logging
import math
import sys
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic
from weakref import ref

import gevent
from gevent import get_hub, getcurrent

from greenpool.core.commons import log
from greenpool.core.connection import RawT
from greenpool.core.errors import PoolError
from greenpool.core.hubs import log_soon, post, weakly
from greenpool.core.state import ConnectionState
from greenpool.core.token import Token

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool
    from greenpool.core.uri_pool import URIPool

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
        self._observed = bool(commons.options.listener or commons.options.hold_warning < math.inf)
        #: Weak, so that a dropped token is noticed.
        self.out: dict[ref[Token[RawT]], ConnectionState[RawT]] = {}
        #: Loans that were dropped or were ended on another thread, for this hub to finish.
        self.strays: deque[tuple[ref[Token[RawT]], Token[RawT] | None]] = deque()
        #: Loans begun since the housekeeper last looked.
        self.count = 0
        self._warned: set[ref[Token[RawT]]] = set()
        self._on_stray = partial(_enqueue, self.strays, local.hub, weakly(self.collect_strays))

    def begin(
        self, pool: URIPool[RawT], state: ConnectionState[RawT], now: float, asked_at: float
    ) -> Token[RawT] | None:
        """Turn reserved room into a token. ``None``: the connection had died, so try again."""
        token: Token[RawT] = Token()
        token._pool = pool
        token._loans = self
        token._state = state
        token._live = False
        token._holder = getcurrent()
        token._since = now
        token._handling = current_error()
        token._watch = watch = ref(token, self._on_stray)
        self.out[watch] = state
        connection = state.connection
        hook = "is_open()"
        try:
            if connection.is_open():
                hook = "lend()"
                token._raw = connection.lend()
                token._live = True
                self.count += 1
                if self._observed:
                    self._observe(token, now - asked_at)
                return token
            state.expire("dead")
        except (Exception, HookTimeout) as error:
            state.expire(self._local.blame(hook, error))
            if hook == "lend()":
                raise PoolError(f"{self._commons.label}: the connection's lend() failed") from error
        finally:
            if not token._live:
                state.expire("interrupted")
                del token._watch
                if self.out.pop(watch, None) is not None:
                    self._local.release(state, now)
        return None

    def end(self, token: Token[RawT], error: BaseException | None) -> None:
        """Reset the connection and release it. May yield, if ``reset`` or ``close`` does."""
        if not token._live:
            return
        token._live = False
        local = self._local
        state = token._state
        watch = token._watch
        greenlet = getcurrent()
        # A cleared reference means that the collector is finalizing the token's owner, at some
        # arbitrary point in the program. The loan is among the strays already.
        if watch() is None or self._commons.inherited:
            return
        if token._holder is not greenlet and local.hub is not get_hub():
            token._holder = None
            state.expire("restored on another thread")
            self._on_stray(watch, token)
            return
        now = monotonic()
        if self._observed:
            self._commons.emit("restored", now - token._since)
        token._holder = greenlet
        token._since = now
        try:
            if not state.connection.reset(token._raw, error):
                state.expire("not reusable" if error is None else "interrupted")
        except (Exception, HookTimeout) as failure:
            state.expire(local.blame("reset()", failure))
        except BaseException:
            state.expire("interrupted")
            raise
        finally:
            token._handling = token._holder = None
            del token._watch  # or its callback would run when the token is freed
            if self.out.pop(watch, None) is not None:
                local.release(state, now)
        # Closing here, and not only in the background, frees the slot even if this thread never
        # runs its hub again.
        if state.reason is not None and not state.borrowers:
            local.close_now(state)

    def collect_strays(self) -> None:
        while self.strays and not self._commons.inherited:
            watch, token = self.strays.popleft()
            if token is not None:
                token._live = True
                gevent.spawn_raw(self.end, token, None)
            else:
                self.reclaim(watch)

    def reclaim(self, watch: ref[Token[RawT]]) -> None:
        """Take back a dropped token's room. Someone may still be using its raw object."""
        state = self.out.pop(watch, None)
        if state is None:
            return
        self._commons.counters.add("reclaimed")
        message = "%s: a token was dropped without being restored; its slot was reclaimed"
        log_soon(log, logging.WARNING, message, self._commons.label)
        if state.multiplexed and self._local.hub is get_hub():
            self._local.release(state, monotonic())
        else:
            state.expire("token dropped")
            self._local.remove(state, close=False)

    def tokens(self) -> list[Token[RawT]]:
        """Return the tokens that are out, oldest first. Safe from any thread."""
        return [token for watch in list(self.out) if (token := watch()) is not None]

    def oldest(self) -> Token[RawT] | None:
        """Safe from any thread."""
        return next((watch() for watch in list(islice(self.out, 1))), None)

    def review(self, now: float) -> None:
        """Look for hung hooks, long holds and dead holders: none needs a timer of its own."""
        options = self._commons.options
        self._warned.intersection_update(self.out)
        for token in self.tokens():
            held = now - token._since
            if token._holder is not None and token._holder.dead:
                _unpin(token)
            elif not token._live and held > options.connect_timeout:
                self._local.hub.loop.run_callback(self._interrupt, token._watch, token._since)
            if token._live and held > options.hold_warning and token._watch not in self._warned:
                self._warned.add(token._watch)
                message = "%s: a connection has been held for %.1f s. It was borrowed at:\n%s"
                stack = "".join(token._stack.format())
                log_soon(log, logging.WARNING, message, self._commons.label, held, stack)

    def _observe(self, token: Token[RawT], waited: float) -> None:
        self._commons.emit("borrowed", waited)
        if self._commons.options.hold_warning < math.inf:
            frames = traceback.walk_stack(sys._getframe(3))
            token._stack = traceback.StackSummary.extract(frames, lookup_lines=False)
            token._stack.reverse()

    def _interrupt(self, watch: ref[Token[RawT]], since: float) -> None:
        token = watch()
        if (
            token
            and watch in self.out
            and token._holder
            and not token._live
            and token._since == since
        ):
            token._holder.throw(HookTimeout("it hung for longer than connect_timeout"))


def _enqueue(
    strays: deque[Any], hub: Any, collect: Callable[[], None], watch: object, token: object = None
) -> None:
    """Runs as a finalizer, so on any thread and in the middle of anything."""
    strays.append((watch, token))
    post(hub, collect)


def _unpin(token: Token[Any]) -> None:
    """Free a token that only a dead greenlet's traceback holds. One handed on stays alive."""
    greenlet, token._holder = token._holder, None
    outcome = getattr(greenlet, "exception", None) or getattr(greenlet, "value", None)
    if isinstance(outcome, BaseException):
        traceback.clear_frames(outcome.__traceback__)
