"""Which endpoint gets the next call, and which gets none. It takes ``now``, and needs no gevent.

Calls are dealt from a shuffled deck with one card for each endpoint. That is even, and it keeps
what a call asks for independent of where it goes, so that endpoints can be compared. Choosing the
least busy would not: the one that holds a long poll would be given nothing else, and look slow.

A caller never waits for a particular endpoint. If the one whose turn it is has no free connection,
the call goes to the next, and a connection is opened in the background.
"""

import math
from collections.abc import Callable, Hashable
from random import Random
from typing import Any

from greenpool.balancing.endpoint import Endpoint, Outcome
from greenpool.balancing.judge import PERSISTENCE, Judge, Record, outclassed_since
from greenpool.balancing.roster import News, Roster

#: Seconds between reviews, while there are calls.
REVIEW_INTERVAL = 0.25
#: A call is overdue, and is judged as it stands, after this many times what the siblings need for
#: nine calls in ten, but not before this many seconds.
OVERDUE_FACTOR = 8
OVERDUE = 0.5
#: After this many bad calls in a row, those in use are taken to be no better than those ejected.
ALL_BAD = 8
#: A connection is opened only to spread the calls if about this many seconds would find it a use.
RECENT = 10.0

#: Where a call went, that endpoint's record at the time, and when the call began.
type _Call = tuple[Endpoint[Any], Record, float]


class Balancer[ConnectionT]:
    """Shares calls among a roster's members, for as long as it has several."""

    def __init__(self, roster: Roster[ConnectionT], random: Random) -> None:
        self.review_at = -math.inf
        self._roster = roster
        self._random = random
        self._deck: list[Endpoint[ConnectionT]] = []
        self._judge = Judge()
        #: The calls that have yet to be judged, oldest first.
        self._in_flight: dict[Hashable, _Call] = {}
        self._calls = self._failures = self._bad_calls_in_a_row = 0
        self._recent_calls = 0.0

    def choose(
        self, is_free: Callable[[ConnectionT], bool], now: float, spread: bool = True
    ) -> ConnectionT | None:
        """Return the free connection that should take the next call, if there is one.

        ``spread`` lets it ask for a connection to an endpoint that has to be passed over.
        """
        roster, last_resort = self._roster, None
        for _ in range(len(self._deck) + len(roster.members)):
            if not self._deck:
                self._deck = roster.members.copy()
                self._random.shuffle(self._deck)
            endpoint = self._deck.pop()
            connection = next(filter(is_free, endpoint.connections), None)
            if endpoint.unanswered and endpoint.is_silent_among(roster.members):
                last_resort = last_resort or connection
            elif connection is not None:
                return connection
            elif spread and self._recent_calls > len(roster.homes) and not endpoint.connecting:
                roster.want(endpoint, now)
        return last_resort

    def begin(self, call: Hashable, connection: ConnectionT, now: float) -> None:
        if call in self._in_flight:  # the last call of that name ended without a word
            self._close(call)
        if (endpoint := self._roster.homes.get(connection)) is not None:
            self._in_flight[call] = (endpoint, endpoint.record, now)
            self._calls += 1
            self._recent_calls += 1
            endpoint.calls += 1
            endpoint.in_flight += 1
            endpoint.unanswered += 1

    def end(self, call: Hashable, connection: ConnectionT, outcome: Outcome, now: float) -> None:
        if outcome == "failed" and (home := self._roster.homes.get(connection)) is not None:
            home.failures += 1
        if call not in self._in_flight:
            return
        endpoint, record, began = entry = self._close(call)
        if outcome == "answered":
            endpoint.unanswered = 0
            self._weigh(entry, now - began, now, answered=True)
        elif outcome == "failed" or (outcome and now - began > self._judge.usual_limit(record)):
            self._weigh(entry, math.inf, now, answered=False)

    def review(self, now: float, full: bool) -> None:
        """Do what time alone calls for. ``full`` says that the pool has no free slot."""
        self._recent_calls *= math.exp((self.review_at - REVIEW_INTERVAL - now) / RECENT)
        self.review_at = now + REVIEW_INTERVAL
        self._judge_the_overdue(now)
        all_bad = self._bad_calls_in_a_row >= ALL_BAD
        totals = self._calls, self._failures
        for endpoint in self._roster.members:
            if endpoint.ejected and (all_bad or endpoint.is_due_a_probe(now, *totals)):
                endpoint.begin_probe()
        if full:
            self._roster.make_room(now)

    def stand_down(self) -> None:
        """Forget the calls in flight, and every conviction, because only one member is left."""
        for call in list(self._in_flight):
            self._close(call)
        self._roster.wipe_records()

    def _close(self, call: Hashable) -> _Call:
        endpoint, _, _ = entry = self._in_flight.pop(call)
        endpoint.in_flight -= 1
        if endpoint.unanswered > endpoint.in_flight:
            endpoint.unanswered = endpoint.in_flight
        return entry

    def _judge_the_overdue(self, now: float) -> None:
        limits: dict[Record, float] = {}
        for call, (_, record, began) in list(self._in_flight.items()):
            if now - began < OVERDUE:
                break
            if record not in limits:
                limits[record] = OVERDUE_FACTOR * self._judge.usual_limit(record)
            if now - began >= limits[record]:
                self._weigh(self._close(call), now - began, now, answered=False)

    def _weigh(self, call: _Call, seconds: float, now: float, *, answered: bool) -> None:
        endpoint, record, began = call
        if endpoint.ejected or record is not endpoint.record:
            return  # it has paid already for the calls from before its ejection
        self._bad_calls_in_a_row = 0 if answered else self._bad_calls_in_a_row + 1
        failed, probing = seconds == math.inf, endpoint.fault is not None
        self._failures += failed
        began_by = now - PERSISTENCE if answered and not probing else now
        convicted = False
        if self._judge.note(record, now if failed else began, seconds) and record.since <= began_by:
            ages = [now - when for _, each, when in self._in_flight.values() if each is not record]
            convicted = self._judge.is_convicted(record, ages, probing)
        members = self._roster.members
        sibling = members[int(self._random.random() * len(members))]
        if convicted or outclassed_since(record, sibling.record) <= began_by:
            if self._can_spare(endpoint, answered):
                return self._eject(endpoint, "failing" if failed else "slow", now)
            record.evidence, record.run = 0.0, 0
        if probing and not record.evidence:
            endpoint.fault = None
            self._roster.news.append(News("readmitted", endpoint.address, None))

    def _can_spare(self, endpoint: Endpoint[ConnectionT], answered: bool) -> bool:
        """The last endpoint stays, and so do slow ones that would outnumber the rest.

        A few that are unusually quick may be near, or doing no work, and must not get every call.
        """
        others = [other for other in self._roster.members if other is not endpoint]
        if not answered:
            return any(other.usable for other in others)
        sound = sum(other.usable and other.fault is None for other in others)
        return sound > sum(other.fault == "slow" for other in others)

    def _eject(self, endpoint: Endpoint[ConnectionT], fault: str, now: float) -> None:
        if endpoint.fault is None:
            self._roster.news.append(News("ejected", endpoint.address, fault))
        self._bad_calls_in_a_row = 0
        self._judge.strike_out(endpoint.record)
        endpoint.eject(fault, now, self._calls, self._failures)
        self._roster.retire_all(endpoint, "ejected")
