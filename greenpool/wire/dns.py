"""Name lookups that outlast a lost packet or a dead name server.

Everyone who wants a name at the same time shares one lookup. If it is slow, a recent answer serves
meanwhile, and the question is asked again beside it.

The system's resolver runs on native threads that end soon after the last question. A hub's
own ten would be filled by ten dead names, and would outlive a short-lived thread that used them.
"""

import _socket
import copy
from _queue import Empty, SimpleQueue  # the native ones, whatever is patched
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
from gevent import socket
from gevent.event import Event
from gevent.resolver.thread import Resolver as ThreadResolver

from greenpool.forking import on_fork
from greenpool.hubs import post
from greenpool.locking import lock
from greenpool.lookups import awaiting_dns
from greenpool.threads import start_native_thread, thread_of

type Address = tuple[int, tuple[Any, ...]]  # a family, and what ``connect`` takes

#: Seconds after which a lookup is slow. It is repeated then, and once more after four times that.
SLOW = 0.25
#: For how many seconds, and for how many names, an answer can stand in for a slow or failed lookup.
RECENT = 60.0
MAX_RECENT = 256
#: Lookups that may run at once. Repeats get only half, so that they keep no new name waiting.
MAX_THREADS = 128
#: Seconds for which a thread waits for another question. Starting one costs more than a lookup.
LINGER = 0.1


class _Lookup:
    """One question, however often it is asked. The first answer settles it."""

    __slots__ = ("answer", "family", "host", "hub", "repeats", "started", "waiters")

    def __init__(self, host: str, family: int, hub: Any) -> None:
        self.host = host
        self.family = family
        #: The hub whose resolver is asked, or ``None`` for the system's.
        self.hub = hub
        self.started = monotonic()
        self.repeats = [4 * SLOW, SLOW] if hub is None else []
        self.waiters: dict[Event, Any] = {}  # each with its hub
        self.answer: list[Any] | Exception | None = None


class _Resolver:
    """The process's lookups and recent answers. Any thread may call it."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[str, int], tuple[float, list[Any]]] = OrderedDict()
        self._running: dict[tuple[str, int, Any], _Lookup] = {}
        self._start_afresh()
        on_fork(self, _Resolver._start_afresh)

    def _start_afresh(self) -> None:
        """A forked child has none of the threads that were to answer."""
        self._queue: SimpleQueue[_Lookup] = SimpleQueue()
        self._threads = 0
        #: Threads with nothing to do or, below zero, questions that wait for a thread.
        self._spare = 0
        while self._running:
            error = _socket.gaierror(_socket.EAI_AGAIN, "the process forked during the lookup")
            self._running.popitem()[1].answer = error

    def look_up(self, host: str, family: int) -> list[Any]:
        """Yields."""
        hub, settled = gevent.get_hub(), Event()
        thread_of(hub)  # the answer is posted from another thread
        key = (host, family, None if _uses_system_resolver(hub) else hub)
        with lock:
            if (lookup := self._running.get(key)) is None:
                lookup = _Lookup(*key)
                self._ask(lookup)
                self._running[key] = lookup
            lookup.waiters[settled] = hub
        try:
            awaiting_dns.add(gevent.getcurrent())
            while lookup.answer is None:
                age = monotonic() - lookup.started
                self._repeat_if_due(lookup, age)
                if age >= SLOW and (recent := self._recall(lookup)):
                    return recent
                settled.wait(max(SLOW - age % SLOW, 0.001))
        finally:
            awaiting_dns.discard(gevent.getcurrent())
            with lock:
                del lookup.waiters[settled]
        if isinstance(lookup.answer, list):
            return lookup.answer
        if recent := self._recall(lookup):
            return recent
        raise copy.copy(lookup.answer)  # each caller adds a traceback to its own

    def _recall(self, lookup: _Lookup) -> list[Any]:
        when, answer = self._recent.get((lookup.host, lookup.family), (0.0, []))
        return answer if monotonic() - when < RECENT else []

    def _repeat_if_due(self, lookup: _Lookup, age: float) -> None:
        with lock:
            busy = self._threads - self._spare
            if lookup.repeats and age >= lookup.repeats[-1] and busy < MAX_THREADS / 2:
                lookup.repeats.pop()
                self._ask(lookup)

    def _ask(self, lookup: _Lookup) -> None:
        if lookup.hub is not None:
            gevent.spawn(self._run, lookup, socket.getaddrinfo)
            return
        if self._spare <= 0 and self._threads < MAX_THREADS:
            start_native_thread(self._work, ())
            self._threads += 1
        else:
            self._spare -= 1
        self._queue.put(lookup)

    def _work(self) -> None:
        """The body of a native thread, which must not make a hub."""
        while True:
            try:
                self._run(self._queue.get(timeout=LINGER), _socket.getaddrinfo)
            except Empty:
                with lock:
                    if self._spare > 0:  # or else a question came at the last moment
                        self._spare -= 1
                        self._threads -= 1
                        return
            else:
                with lock:
                    self._spare += 1

    def _run(self, lookup: _Lookup, ask: Callable[..., Any]) -> None:
        answer: list[Any] | Exception
        try:
            answer = list(ask(lookup.host, None, lookup.family, _socket.SOCK_STREAM))
        except Exception as error:
            answer = error.with_traceback(None)
        with lock:
            if lookup.answer is not None:
                return
            self._remember((lookup.host, lookup.family), answer)
            lookup.answer = answer
            self._running.pop((lookup.host, lookup.family, lookup.hub), None)
            for settled, hub in lookup.waiters.items():
                post(hub, settled.set)

    def _remember(self, name: tuple[str, int], answer: list[Any] | Exception) -> None:
        # Only a failure to get any reply leaves the last answer standing.
        if getattr(answer, "errno", None) != _socket.EAI_AGAIN:
            self._recent.pop(name, None)
        if isinstance(answer, list):
            self._recent[name] = (monotonic(), answer)
            if len(self._recent) > MAX_RECENT:
                self._recent.popitem(last=False)


def _uses_system_resolver(hub: Any) -> bool:
    """Say whether the program has left gevent's way of looking names up as it was."""
    module = getattr(socket.getaddrinfo, "__globals__", {}).get("__name__", "")
    return module.startswith("gevent.") and type(hub.resolver) is ThreadResolver


_resolver = _Resolver()


def getaddrinfo(host: str, port: int, family: int = 0, type: int = 0) -> list[Any]:
    """Do as ``socket.getaddrinfo`` does for a stream socket. Yields, unless given an IP address."""
    try:
        found = _socket.getaddrinfo(
            host, None, family, _socket.SOCK_STREAM, 0, _socket.AI_NUMERICHOST
        )
    except _socket.gaierror:
        found = None
    # Outside the handler, or every failed lookup would seem to follow from that error.
    found = found or _resolver.look_up(host, family)
    return [(*entry[:4], (entry[4][0], port, *entry[4][2:])) for entry in found]


def resolve(host: str, port: int) -> list[Address]:
    """Return the addresses of ``host``. Yields, unless it is an IP address."""
    return [(entry[0], entry[4]) for entry in getaddrinfo(host, port)]
