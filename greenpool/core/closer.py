"""Closes retired connections, and ends the loans that their holders could not end."""

from collections.abc import Callable, Iterable
from itertools import islice
from time import monotonic
from weakref import ref

from gevent import get_hub

from greenpool.core import hooks
from greenpool.core.dispatcher import Dispatcher
from greenpool.core.options import Options
from greenpool.core.schedule import Schedule
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.token import Loan
from greenpool.hubs import post, spawn
from greenpool.locking import lock


class Closer[RawT]:
    """A method that takes ``now`` needs the lock. ``on_change`` is told when a slot comes free."""

    def __init__(
        self,
        options: Options,
        dispatcher: Dispatcher[RawT],
        schedule: Schedule,
        on_change: Callable[[float], None],
    ) -> None:
        #: Loans to end, each with a function that ends it properly, or ``None`` if its token was
        #: dropped. A finalizer may append to this, in the middle of anything.
        self.loans_to_end: list[tuple[ref[Loan], Callable[[], object] | None]] = []
        #: For each hub, how many greenlets have been asked to ``_tidy`` there and have yet to run.
        self._tidiers: dict[object, int] = {}
        self._options = options
        self._dispatcher = dispatcher
        self._schedule = schedule
        self._on_change = on_change

    def claim(self, state: ConnectionState[RawT], now: float, to_close: bool = True) -> bool:
        """Take a retired connection, to pass to ``close``. False: it is not to be had."""
        inventory, reporter = self._dispatcher.inventory, self._dispatcher.reporter
        if not inventory.remove(state, get_hub()):
            return False
        if self._schedule.watchers:
            self._schedule.stay_awake(now)
        self._dispatcher.slots.expect_by(state, now + self._options.connect_timeout)
        if not state.connection.deferred:
            reporter.emit("retired", now - state.created_at, state.reason, state.peer)
            reporter.count("closed", to_close)
        return True

    def close(self, state: ConnectionState[RawT]) -> None:
        """Close a claimed connection, and only then free its slot. May yield."""
        try:
            limit = self._options.connect_timeout
            hooks.close(state.connection, state.reason, limit, self._dispatcher.reporter)
        finally:
            with lock:
                self._dispatcher.slots.release(state)
                self._on_change(monotonic())

    def put_off(self, watch: ref[Loan], end: Callable[[], object] | None) -> None:
        """Take a loan that cannot be ended here. A finalizer may call it, so it only takes note."""
        self.loans_to_end.append((watch, end))
        with lock:
            self._schedule.tick_soon(list(self._dispatcher.queue.hubs)[:1] or self._schedule.alarms)

    def reclaim(self, watch: ref[Loan], now: float) -> None:
        """Free a dropped token's slot, but close nothing: its raw object may still be in use."""
        if (state := self._dispatcher.write_off(watch, now)) is None:
            return
        reporter = self._dispatcher.reporter
        reporter.emit("reclaimed", 0.0)
        reporter.warn("a token was dropped without being restored; its slot was reclaimed")
        if not state.multiplexed and self.claim(state, now, to_close=False):
            self._dispatcher.slots.release(state)
        self._on_change(now)

    def tidy_one(self) -> bool:
        """End one loan, or close one retired connection. False: there is none. May yield."""
        with lock:
            watch, end = self.loans_to_end.pop(0) if self.loans_to_end else (None, None)
            state = None if watch else next(reversed(self._dispatcher.inventory.retired), None)
            if state is not None:
                self.claim(state, monotonic())
            elif watch and end is None:
                self.reclaim(watch, monotonic())
        if state is not None:
            self.close(state)
        elif end is not None:
            end()
        return bool(state or watch)

    def call_tidiers(self) -> None:
        """Each piece of work gets a greenlet, but goes to whichever runs first on any thread."""
        hub = self._dispatcher.queue.running_hub or get_hub()
        work = len(self._dispatcher.inventory.retired) + len(self.loans_to_end)
        for _ in range(work - self._tidiers.get(hub, 0)):
            self._tidiers[hub] = self._tidiers.get(hub, 0) + 1
            spawn(self._tidy) if hub is get_hub() else post(hub, spawn, self._tidy)

    def idle_to_spare(self, urgent: bool) -> Iterable[ConnectionState[RawT]]:
        """Return the connections that may give way when the process is short of descriptors."""
        idle = self._dispatcher.inventory.idle
        if self._options.load_test and not urgent:
            return ()
        return islice(idle, max(len(idle) - self._options.min_idle, 0))

    def give_up(self, state: ConnectionState[RawT]) -> None:
        self._dispatcher.inventory.retire(state, Reason.DESCRIPTORS_SHORT, monotonic())
        self.call_tidiers()

    def forget_hub(self, hub: object) -> None:
        self._tidiers.pop(hub, None)

    def inherit(self) -> None:
        self.loans_to_end.clear()

    def _tidy(self) -> None:
        with lock:
            if (left := self._tidiers.pop(get_hub(), 0) - 1) > 0:
                self._tidiers[get_hub()] = left
        hooks.unattended(self._dispatcher.reporter, self.tidy_one)
