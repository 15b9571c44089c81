"""Waiting for a server's answer, and telling a slow one from a silent one."""

import math
from collections.abc import Callable
from time import monotonic

from greenpool.makers.dbapi.monitor import Monitor, Question, Session
from greenpool.makers.dbapi.sockets import resends

#: Seconds for which a query with no read timeout may be quiet before the server is asked about it.
ASK_AFTER = 5.0
#: One bad answer may have crossed with the reply, or have met a single lost packet.
_BAD_ANSWERS = 2
#: Seconds between looks at a question that is out.
_LOOK_EVERY = 0.05
#: The kernel has by then resent one packet for some 13 s.
_RESENDS = 6

READ, WRITE = 1, 2


class Silence(TimeoutError):
    """The server is not to be waited for any longer. Each driver turns it into its own error."""


class Waits:
    """How one connection waits. It does not keep the connection, which refers to it, alive."""

    def __init__(self) -> None:
        self.timeout = math.inf
        #: A greenlet is waiting for the server at this moment.
        self.waiting = False
        #: Some wait ended in ``Silence``.
        self.met_silence = False
        self._watched: tuple[Monitor, Session, int] | None = None
        self._on_abandon: Callable[[], None] = lambda: None

    def watch(
        self, monitor: Monitor, session: Session, descriptor: int, on_abandon: Callable[[], None]
    ) -> None:
        """From now on, ask about quiet queries, and report a wait that is cut short."""
        self._watched = monitor, session, descriptor
        self._on_abandon = on_abandon

    def wait_for(self, events: int, seconds: float) -> bool:
        """Yield until the socket is ready for ``READ``, ``WRITE`` or either. False: it was not."""
        raise NotImplementedError

    def await_server(self, events: int) -> None:
        """Yield until the socket is ready, while the server owes an answer."""
        self.waiting = True
        try:
            if self.timeout == math.inf and self._watched is not None:
                if not self.wait_for(events, ASK_AFTER):
                    self._wait_while_working(events, *self._watched)
            elif not self.wait_for(events, self.timeout):
                self._give_up(f"the server was silent for {self.timeout:g} s (read_timeout)")
        except BaseException:
            self.waiting = False
            self._on_abandon()
            raise
        self.waiting = False

    def _wait_while_working(
        self, events: int, monitor: Monitor, session: Session, descriptor: int
    ) -> None:
        since = monotonic() - ASK_AFTER
        bad_answers = 0
        while bad_answers < _BAD_ANSWERS:
            question = Question(session)
            monitor.submit(question)
            while not question.done:
                if self.wait_for(events, _LOOK_EVERY):
                    return
            # A proxy cannot say that this one connection's packets are lost, but the kernel can.
            bad = question.silent or resends(descriptor) >= _RESENDS
            bad_answers = bad_answers + 1 if bad else 0
            if self.wait_for(events, ASK_AFTER / 5 if bad else ASK_AFTER):
                return
        self._give_up(
            f"the server was silent for {monotonic() - since:.0f} s, and is out of reach or not"
            " working on the query"
        )

    def _give_up(self, reason: str) -> None:
        self.met_silence = True
        raise Silence(f"{reason}, so we hung up")
