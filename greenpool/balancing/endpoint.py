"""One address of an origin, and how it stands.

An endpoint can be out of favour in two ways, which are independent.

- Its calls went badly::

      healthy -- convicted --> ejected -- its time is served --> probing -- cleared --> healthy
                                  ^----------- convicted again -----'

- Its last connect failed. It gets no other for a while, but what is open to it stays in use.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from greenpool.balancing.judge import PROBATION, Record
from greenpool.balancing.membership import Target

#: How the server did in one loan. "abandoned": the borrower stopped waiting. ``None``: no evidence.
type Outcome = Literal["answered", "failed", "abandoned"] | None

UNREACHABLE = "could not connect"

#: Seconds until the first probe. Each that fails doubles the time, up to one of these limits.
FIRST_PAUSE = 1.0
LONGEST_CONNECT_PAUSE = 8.0
LONGEST_EJECTION = 24.0
#: A probe is somebody's call, so this many must go elsewhere first, unless that takes too long.
CALLS_PER_PROBE = 500
#: A first conviction is tested at once if the siblings then fail this many calls themselves.
SHARED_FAILURES = 3
#: An endpoint is passed over once it owes this many answers more than twice what another owes.
SILENCE = 4


@dataclass(frozen=True, slots=True)
class EndpointHealth:
    """A snapshot of one endpoint."""

    address: str
    state: Literal["healthy", "ejected", "probing"]
    #: Why it is not healthy: "could not connect", "failing" or "slow".
    reason: str | None
    connections: int
    #: Loans so far, and how many of them the server failed.
    calls: int
    failures: int

    def __str__(self) -> str:
        return (
            f"{self.address}: {self.state}{f' ({self.reason})' if self.reason else ''},"
            f" connections {self.connections}, calls {self.calls}, failures {self.failures}"
        )


class Endpoint[ConnectionT]:
    """Only its roster and its balancer change it."""

    def __init__(self, target: Target) -> None:
        self.target = host, port = target
        self.is_ipv6 = ":" in host
        self.address = f"[{host}]:{port}" if self.is_ipv6 else f"{host}:{port}"
        #: What its connections call their peer, which differs if the host is a name.
        self.peer = self.address
        #: It is in the latest answer. One that only lingers gets no new connection.
        self.listed = True
        #: Oldest first, which is the order of use, so that a surplus goes idle and is closed.
        self.connections: dict[ConnectionT, None] = {}
        self.connecting = 0
        self.calls = self.failures = 0
        #: Calls in flight that are not yet overdue, and those of them begun since its last answer.
        self.in_flight = self.unanswered = 0
        self.record = Record()
        #: Connects that have failed in a row, and when the next may start.
        self.failed_connects = 0
        self.connect_at = -math.inf
        #: What it was convicted of, until it is cleared.
        self.fault: str | None = None
        self.ejected = False
        self._pause = 0.0
        self._ejected_at = -math.inf
        self._calls_at_ejection = 0
        self._doubted_at = math.inf

    @property
    def unreachable(self) -> bool:
        return bool(self.failed_connects) and not self.connections

    @property
    def usable(self) -> bool:
        return not (self.ejected or self.unreachable)

    @property
    def size(self) -> int:
        return len(self.connections) + self.connecting

    def can_connect(self, now: float) -> bool:
        """Say whether a connect may start. After a failure, only one runs at a time."""
        doubtful = self.failed_connects and (self.connecting or now < self.connect_at)
        return self.listed and not (self.ejected or doubtful)

    def is_silent_among(self, siblings: Iterable[Endpoint[ConnectionT]]) -> bool:
        """Say whether it owes so many answers that it may have hung."""
        if self.fault is not None:  # it is probed with one call at a time
            return self.unanswered > 0
        if self.unanswered <= SILENCE:
            return False
        least = min((each.unanswered for each in siblings if each.connections), default=0)
        return self.unanswered > SILENCE + 2 * least

    def note_failed_connect(self, now: float) -> None:
        if now >= self.connect_at:  # connects that fail together count once
            pause = FIRST_PAUSE * 2 ** min(self.failed_connects, 10)
            self.connect_at = now + min(pause, LONGEST_CONNECT_PAUSE)
            self.failed_connects += 1

    def note_connection(self, connection: ConnectionT) -> None:
        self.connections[connection] = None
        self.failed_connects, self.connect_at = 0, -math.inf

    def eject(self, fault: str, now: float, origin_calls: int, origin_failures: int) -> None:
        relapse = now - self._ejected_at < 3 * LONGEST_EJECTION
        self._pause = min(2 * self._pause, LONGEST_EJECTION) if relapse else FIRST_PAUSE
        self.fault, self.ejected, self.record = fault, True, Record()
        self._ejected_at, self._calls_at_ejection = now, origin_calls
        self._doubted_at = math.inf if relapse else origin_failures + SHARED_FAILURES

    def is_due_a_probe(self, now: float, origin_calls: int, origin_failures: int) -> bool:
        if origin_failures >= self._doubted_at:  # it may only have been first to show the trouble
            return True
        enough_calls = origin_calls - self._calls_at_ejection >= CALLS_PER_PROBE
        return now - self._ejected_at >= (self._pause if enough_calls else LONGEST_EJECTION)

    def begin_probe(self) -> None:
        self.ejected, self.record = False, Record(PROBATION)

    def health(self) -> EndpointHealth:
        return EndpointHealth(
            self.address,
            "ejected" if not self.usable else "probing" if self.fault else "healthy",
            UNREACHABLE if self.unreachable else self.fault,
            len(self.connections),
            self.calls,
            self.failures,
        )
