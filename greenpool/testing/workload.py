"""What the callers of a soak do, and when."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from greenpool.core.options import check_count, check_seconds

_TIMES = ("start_jitter", "hold", "hold_jitter", "pause", "pause_jitter")


@dataclass(eq=False, kw_only=True)
class Workload:
    """The settings of a soak that describe its callers. Times are seconds."""

    use: Callable[[Any], object] | None = None
    borrowers: int = 50
    start_jitter: float = 0.1
    hold: float = 0.005
    hold_jitter: float = 0.01
    pause: float = 0.01
    pause_jitter: float = 0.02
    #: Calls a second, which arrive at random whether or not earlier ones have finished. It takes
    #: the place of ``borrowers`` and their pauses.
    rate: float | None = None
    #: How long a caller gives its whole call, before a ``gevent.Timeout`` ends it.
    deadline: float | None = None
    #: Callers pass their deadline to ``borrow``. Otherwise the pool cannot see it.
    tell_deadline: bool = False
    #: The chance that a kill or a timeout is aimed at a loan, and that a loan is discarded.
    kill_rate: float = 0.0
    discard_rate: float = 0.0

    def _check_workload(self) -> None:
        check_count("borrowers", self.borrowers, least=1)
        for name in _TIMES:
            check_seconds(name, getattr(self, name), zero=True)
        for name in ("borrowers", "deadline", *_TIMES):
            if getattr(self, name) == math.inf:
                raise ValueError(f"{name} must be finite")
        for name in ("kill_rate", "discard_rate"):
            if not (isinstance(chance := getattr(self, name), (int, float)) and 0 <= chance <= 1):
                raise ValueError(f"{name} must be between 0 and 1, not {chance!r}")
        rate = self.rate
        if rate is not None and not (isinstance(rate, (int, float)) and 0 < rate < math.inf):
            raise ValueError(f"rate must be a positive number of calls a second, not {rate!r}")
        if self.deadline is not None:
            check_seconds("deadline", self.deadline)
        elif self.tell_deadline:
            raise ValueError("tell_deadline needs a deadline")
        if self.use is not None and not callable(self.use):
            raise TypeError(f"use must be callable, not {self.use!r}")
