"""Reaching a server's sessions from outside: to cancel a statement, or to ask how one is doing.

The work is done on a native thread that lives only while there is some. The caller's own thread
would not do: once its query has timed out, it may end, or never run its hub again.
"""

import _socket
import atexit
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from time import monotonic
from typing import Any, Protocol
from weakref import WeakSet

import gevent
from gevent.monkey import get_original

from greenpool.forking import on_fork, sever
from greenpool.hubs import post, wait_until
from greenpool.locking import lock
from greenpool.makers.dbapi.hooks import connecting
from greenpool.threads import start_native_thread, thread_of
from greenpool.wire import tcp

#: Seconds in which a server must let the monitor in, or count as out of reach.
REACH_WITHIN = 6.0
#: Seconds for which a cancel is tried.
CANCEL_WITHIN = 10.0
#: Seconds in which a statement should obey a cancel request, before more is tried.
_OBEY_WITHIN = 0.2
#: After this many requests, the statement is taken to be in a proxy's own queue. Only hanging up
#: withdraws it from there.
_REQUESTS_TO_A_PROXY = 2
#: Seconds for which a process that is exiting waits for its cancels.
_EXIT_WITHIN = 2.0

_sleep = get_original("time", "sleep")
_monitors: WeakSet[Monitor] = WeakSet()


class Session(Protocol):
    """One connection's session on its server. Each method but the properties yields."""

    @property
    def address(self) -> Hashable:
        """Sessions with equal addresses can be looked at through one extra connection."""

    @property
    def proxied(self) -> bool:
        """A pooler stands between, so the server knows the session by some other name."""

    def connect(self) -> Any:
        """Open an extra connection to the same address, as the same user."""

    def is_stalled(self, extra: Any) -> bool:
        """Say whether ``extra`` provably reached the same server, which is not working on it."""

    def end(self, extra: Any) -> bool:
        """End it, if ``extra`` provably reached the same server. True: it is gone."""


class Question:
    """Whether the server is working on a session's statement."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.done = False
        #: False if the server is working on it, and also if it answered but could not say.
        self.silent = True

    def finish(self) -> None:
        """End it unasked, which is as if the server could not say."""
        self.silent, self.done = False, True


class Cancel:
    """A statement to stop. Its connection is never used again, so no other statement can be hit.

    ``request`` sends the protocol's own cancel request, if it has one. ``sock`` is a duplicate of
    the connection's socket, on which the server will say that the statement has ended.
    """

    def __init__(
        self,
        session: Session,
        request: Callable[[], None] | None = None,
        sock: _socket.socket | None = None,
    ) -> None:
        self.session = session
        self.done = False
        self.stopped = False
        self._request = request
        self._requests = 0
        self._deadline = monotonic() + CANCEL_WITHIN
        self._sock = sock
        self._readable = sock and tcp.readable_probe(sock.fileno())
        if sock is not None:
            on_fork(self, Cancel._leave_to_parent)

    def send_request(self) -> None:
        """Yields."""
        if self._request is not None:
            with suppress(Exception):  # ending the session is tried next
                self._request()
                self._requests += 1
        if self.session.proxied and self._requests >= _REQUESTS_TO_A_PROXY:
            self.may_yet_obey()
            self.finish()  # at once, or the proxy could start it with no request to follow

    def may_yet_obey(self) -> bool:
        """Look for the statement's end, and say whether it is worth waiting for."""
        if self._requests and self._readable and not (self.stopped or self.done):
            self.stopped = bool(self._readable())
            return not self.stopped
        return False

    def finish_if_over(self) -> None:
        in_vain = self.session.proxied and self._request is None
        if self.stopped or in_vain or monotonic() > self._deadline:
            self.finish()

    def finish(self) -> None:
        self._request = None
        if self._sock is not None:
            self._sock.close()
        self.done = True

    def _leave_to_parent(self) -> None:
        sever(self._sock.fileno() if self._sock else None)


class Monitor:
    """Serves one pool's questions and cancels, over one connection at a time."""

    _jobs: list[Question | Cancel]
    #: A thread has the jobs. Another that has run out of them may still be ending.
    _running: bool
    threads: int
    #: That thread's hub, and the greenlet that does the work.
    _worker: tuple[Any, Any] | None
    _is_stopped = False

    def __init__(self) -> None:
        self._start_afresh()
        on_fork(self, Monitor._start_afresh)
        _monitors.add(self)

    def submit(self, job: Question | Cancel) -> None:
        """Have ``job.done`` become true in a while. Never yields."""
        with lock:
            self._jobs.append(job)
            if self._is_stopped:
                self._drop_jobs()
            elif not self._running:
                self._running = True
                try:
                    self.threads += 1
                    start_native_thread(self._run, ())
                except RuntimeError:  # the process can have no more threads
                    self.threads -= 1
                    self._drop_jobs()

    def stop(self) -> None:
        """Give all work up, for good. Never yields."""
        with lock:
            self._is_stopped = True
            if self._running and (worker := self._worker) is not None:
                post(worker[0], worker[1].throw)

    def is_cancelling(self) -> bool:
        return any(isinstance(job, Cancel) and not job.done for job in list(self._jobs))

    def _run(self) -> None:
        thread = None
        try:
            hub, pause = gevent.get_hub(), 0.0
            thread = thread_of(hub)
            self._worker = hub, gevent.getcurrent()
            while jobs := self._unfinished():
                for address in {job.session.address for job in jobs}:
                    _visit([job for job in jobs if job.session.address == address])
                if not all(job.done for job in jobs):
                    pause = min(pause * 2 + 0.02, 0.5)
                    wait_until(lambda: len(self._jobs) > len(jobs), pause)
        except Exception, gevent.GreenletExit:  # stopped, or with no descriptor for the hub
            self._drop_jobs()
        finally:
            if thread is not None:
                thread.end()
            with lock:
                self.threads -= 1

    def _drop_jobs(self) -> None:
        with lock:
            jobs, self._jobs, self._running, self._worker = self._jobs, [], False, None
        for job in jobs:
            job.finish()

    def _unfinished(self) -> list[Question | Cancel]:
        with lock:
            self._jobs = [job for job in self._jobs if not job.done]
            if self._is_stopped or not self._jobs:
                self._drop_jobs()
            return list(self._jobs)

    def _start_afresh(self) -> None:
        self._jobs = []
        self._running, self._worker, self.threads = False, None, 0


def _visit(jobs: list[Question | Cancel]) -> None:
    """Do what can be done now for the sessions at one address. Yields."""
    cancels = [job for job in jobs if isinstance(job, Cancel)]
    questions = [job for job in jobs if isinstance(job, Question)]
    with gevent.Timeout(REACH_WITHIN, False):
        for cancel in cancels:
            cancel.send_request()
        wait_until(lambda: not [c for c in cancels if c.may_yet_obey()], _OBEY_WITHIN)
        running = [c for c in cancels if not (c.stopped or c.session.proxied)]
        if running or questions:
            _use_extra_connection(running, questions)
    for cancel in cancels:
        cancel.finish_if_over()
    for question in questions:
        question.done = True


def _use_extra_connection(cancels: list[Cancel], questions: list[Question]) -> None:
    extra = None
    with connecting(), suppress(Exception):
        extra = (cancels or questions)[0].session.connect()
    # Even a refusal is an answer: a server that is full, or draining, still finishes its work.
    for question in questions:
        question.silent = False
    if extra is not None:
        with suppress(Exception), closing(extra):
            for cancel in cancels:
                cancel.stopped = cancel.session.end(extra)
            for question in questions:
                session = question.session
                question.silent = not session.proxied and session.is_stalled(extra)


def is_cancelling() -> bool:
    """Say whether any pool of this process has a cancel under way."""
    return any(monitor.is_cancelling() for monitor in list(_monitors))


@atexit.register
def _finish() -> None:
    """Let cancels finish, since a write must not commit because its program left on a timeout.

    Then end the threads: one that ran a hub while the interpreter was torn down would crash it.
    """
    _block_while(is_cancelling)
    monitors = list(_monitors)
    for monitor in monitors:
        monitor.stop()
    _block_while(lambda: any(monitor.threads for monitor in monitors))


def _block_while(condition: Callable[[], bool]) -> None:
    deadline = monotonic() + _EXIT_WITHIN
    while condition() and monotonic() < deadline:
        _sleep(0.005)
