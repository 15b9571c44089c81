"""Finding a connection that has gone silent."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from greenpool.wire.threads import discard

#: Seconds without a byte after which a busy connection is asked for a sign of life, and then the
#: seconds that it has to give one.
SILENCE = 1.0


class Probe:
    """A silent connection is only kept from new streams, not cut: the link may be slow.

    ``ask`` sends a PING, ``listen`` takes in whatever has arrived, and ``on_verdict`` is called
    when ``silent`` has been set. None of them may yield.
    """

    def __init__(
        self,
        loop: Any,
        ask: Callable[[], None],
        listen: Callable[[], None],
        on_verdict: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._ask = ask
        self._listen = listen
        self._on_verdict = on_verdict
        self._timer: Any = None
        self.silent = False
        self.heard_at = monotonic()

    def start(self) -> None:
        if self._timer is None:
            self._ask()
            self._timer = self._loop.timer(SILENCE, ref=False)
            self._timer.start(self._judge, update=True)

    def start_if_quiet(self, *, busy: bool) -> None:
        """Idle connections are often quiet, so they are given longer."""
        if monotonic() - self.heard_at > (SILENCE if busy else 10 * SILENCE):
            self.start()

    def hear(self) -> None:
        """Any byte is an answer, and so is the end of the connection."""
        self.heard_at = monotonic()
        if self._timer is not None or self.silent:
            self._conclude(silent=False)

    def stop(self) -> None:
        discard(self._loop, self._timer)
        self._timer = None

    def _judge(self) -> None:
        self._listen()  # a busy loop may not have got to the answer
        if self._timer is not None:
            self._conclude(silent=True)

    def _conclude(self, *, silent: bool) -> None:
        self.stop()
        self.silent = silent
        self._on_verdict()
