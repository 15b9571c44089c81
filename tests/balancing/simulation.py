"""A pool, its callers and some replicas around a real ``Balancer``, in simulated time."""

import heapq
import math
from collections import Counter, deque
from itertools import count
from random import Random

from greenpool.balancing.balancer import Balancer
from greenpool.balancing.membership import Answer
from greenpool.balancing.roster import Roster

HANG = math.inf


def steady(rng):
    return 0.02 * rng.lognormvariate(0, 0.3)


class Simulation:
    """``serve(replica, seconds)`` gives a call's duration and whether it failed."""

    def __init__(self, replicas, rate, work=steady, max_size=100, timeout=5.0, seed=0):
        self.rng = Random(seed)
        self.roster = Roster(Random(seed + 1))
        self.balancer = Balancer(self.roster, Random(seed + 2))
        self.rate, self.work, self.max_size, self.timeout = rate, work, max_size, timeout
        self.serve = lambda replica, seconds: (seconds, False)
        self.refusing = set()
        self.look_up = lambda: range(replicas)
        self.now = 0.0
        self.connects = 0
        #: When each call began, and on which replica.
        self.calls = []
        self.news = []
        self._events, self._serials = [], count()
        self._idle, self._retired, self._queue = set(), set(), deque()
        self._size = self._connecting = 0
        self._refresh()
        self._arrive()

    def run(self, seconds):
        """Return each replica's share of the calls that began meanwhile."""
        end, first = self.now + seconds, len(self.calls)
        while self._events[0][0] < end:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
            self._settle()
        self.now = end
        counts = Counter(replica for _, replica in self.calls[first:])
        return Counter({replica: n / counts.total() for replica, n in counts.items()})

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._serials), action, args))

    def keep_calling(self, seconds):
        """Add a caller who makes one call of this length after another."""
        self._queue.append((seconds, lambda: self.keep_calling(seconds)))

    @property
    def ejections(self):
        return [int(news.address.split(":")[0]) for news in self.news if news.kind == "ejected"]

    def _refresh(self):
        targets = tuple((str(replica), 80) for replica in self.look_up())
        self.roster.update(Answer(targets, from_dns=True), self.now)
        self.after(5, self._refresh)

    def _arrive(self):
        self._queue.append((self.work(self.rng), None))
        self.after(self.rng.expovariate(self.rate), self._arrive)

    def _settle(self):
        balancer, roster = self.balancer, self.roster
        if self._queue and self.now >= balancer.review_at:
            balancer.review(self.now, self._size >= self.max_size)
        while roster.to_retire:
            connection, _ = roster.to_retire.pop()
            self._retired.add(connection)
            if connection in self._idle:
                self._idle.remove(connection)
                self._release(connection)
        self.news += roster.news
        roster.news.clear()
        while self._queue and self._idle:
            connection = balancer.choose(self._idle.__contains__, self.now)
            self._idle.remove(connection)
            self._lend(connection, *self._queue.popleft())
        while self._size < self.max_size and (roster.wanted or len(self._queue) > self._connecting):
            self._size += 1
            self._connecting += 1
            self.connects += 1
            self.after(0.005, self._connect, roster.plan_connect(self.now))

    def _connect(self, plan):
        self._connecting -= 1
        self.roster.end_connect(plan)
        for reached, endpoint in enumerate(plan):
            if (replica := int(endpoint.target[0])) not in self.refusing:
                connection = (replica, next(self._serials))
                self._idle.add(connection)
                self.roster.note_connect(plan[: reached + 1], connection, self.now)
                return
        self._size -= 1
        self.roster.note_connect(plan, None, self.now)

    def _lend(self, connection, work, then):
        call = next(self._serials)
        self.calls.append((self.now, connection[0]))
        self.balancer.begin(call, connection, self.now)
        seconds, failed = self.serve(connection[0], work)
        outcome = "abandoned" if seconds == HANG else "failed" if failed else "answered"
        seconds = self.timeout if seconds == HANG else seconds
        self.after(seconds, self._restore, call, connection, outcome, then)

    def _restore(self, call, connection, outcome, then):
        self.balancer.end(call, connection, outcome, self.now)
        if outcome == "abandoned":
            self._retired.add(connection)
        self._release(connection)
        if then:
            then()

    def _release(self, connection):
        if connection in self._retired:
            self._size -= 1
            self.roster.forget(connection)
        else:
            self._idle.add(connection)
