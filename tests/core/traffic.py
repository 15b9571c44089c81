"""Open-loop callers with deadlines, for a pool in simulated time."""

import math
import random
from dataclasses import dataclass

import gevent

from greenpool import BorrowTimeout

#: Ways to draw a call's length. Each averages 0.1 s, so ten connections serve 100 a second.
WORK = {
    "even": lambda rng: 0.1,
    "long-tailed": lambda rng: rng.lognormvariate(math.log(0.1) - 0.5, 1),
    "two-speed": lambda rng: 0.55 if rng.random() < 0.1 else 0.05,
}
CAPACITY = 100


@dataclass
class Call:
    began: float
    patience: float
    work: float
    served: float | None = None
    ended: float | None = None
    ok: bool = False


class Traffic:
    """``told`` says whether callers give the pool their deadlines, or only act on them."""

    def __init__(self, loop, pool, *, told, work="even", patience=lambda rng: 1):
        self.loop, self.pool, self.told = loop, pool, told
        self.work, self.patience = WORK[work], patience
        self.rng = random.Random(1)
        self.calls, self.jobs = [], []
        self.paused_until = 0
        #: What a caller's timeout raises, if not itself.
        self.error = None

    def run(self, rate, seconds):
        """Return the calls that began meanwhile. Some are still running."""
        first, end = len(self.calls), self.loop.time + seconds
        while self.loop.time < end:
            gevent.sleep(self.rng.expovariate(rate))
            self.calls.append(Call(self.loop.time, self.patience(self.rng), self.work(self.rng)))
            self.jobs.append(gevent.spawn(self.make, self.calls[-1]))
        return self.calls[first:]

    def finish(self):
        gevent.joinall(self.jobs, raise_error=True)

    def make(self, call):
        deadline = call.began + call.patience if self.told else None
        limit = gevent.Timeout(call.patience if call.patience < math.inf else None, self.error)
        try:
            with limit, self.pool.connection(deadline=deadline, timeout=60):
                call.served = self.loop.time
                gevent.sleep(call.work + max(self.paused_until - self.loop.time, 0))
            call.ok = True
        except gevent.Timeout, BorrowTimeout, KeyError:
            pass
        call.ended = self.loop.time
