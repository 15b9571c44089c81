"""An origin's endpoints, the connections that each has, and where the next one should go.

This does no I/O and has no clock. It takes ``now``, and leaves what it decides in ``wanted``,
``to_retire`` and ``news`` for the pool to act on.
"""

from random import Random
from typing import Literal, NamedTuple

from greenpool.balancing.endpoint import UNREACHABLE, Endpoint
from greenpool.balancing.judge import Record
from greenpool.balancing.membership import Answer, Membership, Target

#: How many connects to endpoints that seemed sound may fail in a row before callers are told.
TRIES = 3


class News(NamedTuple):
    kind: Literal["ejected", "readmitted"]
    address: str
    reason: str | None


class Roster[ConnectionT]:
    """Knows which endpoints can be reached. Which serve their calls well is for a balancer."""

    def __init__(self, random: Random) -> None:
        #: The endpoints that share the calls.
        self.members: list[Endpoint[ConnectionT]] = []
        self.homes: dict[ConnectionT, Endpoint[ConnectionT]] = {}
        #: The endpoint that the next connect is for. The pool should start one for its sake.
        self.wanted: Endpoint[ConnectionT] | None = None
        self.to_retire: list[tuple[ConnectionT, str]] = []
        self.news: list[News] = []
        self._random = random
        self._membership = Membership()
        self._endpoints: dict[Target, Endpoint[ConnectionT]] = {}
        #: A name's addresses in the other family are the same servers, so they only stand by.
        self._ipv6: bool | None = None
        self._failed_connects_in_a_row = 0
        #: A connection was given up for ``wanted``, so any endpoint must replace it.
        self._replacing = False

    def update(self, answer: Answer, now: float) -> None:
        """Follow an answer, which is not empty."""
        old = self._endpoints
        in_use = {target for target, endpoint in old.items() if endpoint.connections}
        kept = self._membership.update(answer, now, in_use)
        self._endpoints = {each: old.pop(each) if each in old else Endpoint(each) for each in kept}
        for endpoint in old.values():
            endpoint.listed = False
            self.retire_all(endpoint, "no longer an endpoint")
        listed = set(answer.targets)
        for target, endpoint in self._endpoints.items():
            endpoint.listed = target in listed
        families = [self._endpoints[target].is_ipv6 for target in answer.targets]
        if not answer.from_dns:
            self._ipv6 = None
        elif self._ipv6 not in families:
            self._ipv6 = families[0]
        self._list_members()

    def has_alternative(self, peer: str | None) -> bool:
        """Say whether there are several, and one other than ``peer`` can be expected to serve."""
        hopeful = self._failed_connects_in_a_row < TRIES
        return len(self.members) > 1 and any(
            (hopeful or endpoint.connections) and self._is_sound(endpoint)
            for endpoint in self.members
            if endpoint.peer != peer
        )

    def want(self, endpoint: Endpoint[ConnectionT], now: float) -> None:
        """Ask for a connection to ``endpoint``, if it may have one."""
        in_reach = endpoint.can_connect(now) and self._is_in_family(endpoint)
        if in_reach and self.wanted is None and not self._membership.rotating:
            self.wanted = endpoint

    def want_another(self) -> None:
        """Ask for a connect to an endpoint that has none under way, in case the rest are stuck."""
        untried = [each for each in self.members if self._is_sound(each) and not each.connecting]
        self.wanted = self._random.choice(untried) if untried else None

    def make_room(self, now: float) -> None:
        """In a full pool, move a slot from the endpoint that has most to the one with fewest."""
        self.wanted = None
        if needy := [each for each in self.members if each.can_connect(now)]:
            poorest = min(needy, key=lambda endpoint: endpoint.size)
            richest = max(self.members, key=lambda endpoint: len(endpoint.connections))
            if len(richest.connections) >= poorest.size + 2:
                self.want(poorest, now)
            if self.wanted is not None:
                self._replacing = True
                self.to_retire.append((richest.connections.popitem()[0], "rebalanced"))

    def plan_connect(self, now: float, avoid: str | None = None) -> list[Endpoint[ConnectionT]]:
        """Return the endpoints that a connect should try, in order. Call ``end_connect`` later."""
        wanted, self.wanted = self.wanted, None
        retried = wanted if wanted and wanted.failed_connects and not self._replacing else None
        self._replacing = False
        self._recall_if_none_is_left()

        def rank(endpoint: Endpoint[ConnectionT]) -> tuple[object, ...]:
            return (
                endpoint is not wanted or endpoint.peer == avoid or not endpoint.can_connect(now),
                endpoint.connect_at,
                endpoint.peer == avoid,
                endpoint.is_silent_among(self.members),
                endpoint.size,
                self._random.random(),
            )

        allowed = [each for each in self._endpoints.values() if each.listed and not each.ejected]
        ranked = sorted(allowed, key=rank)
        plan = [endpoint for endpoint in ranked if self._is_in_family(endpoint)]
        if not any(endpoint.connections for endpoint in plan):  # so the family may be at fault
            others = [endpoint for endpoint in ranked if not self._is_in_family(endpoint)]
            plan = plan[:1] + others[:1] + plan[1:] + others[1:]
        elif plan[0] is retried and self.has_alternative(plan[0].peer):
            del plan[1:]  # it is only a test, and a connection to another would be a surplus
        plan[0].connecting += 1
        return plan

    def end_connect(self, plan: list[Endpoint[ConnectionT]]) -> None:
        plan[0].connecting -= 1

    def note_connect(
        self, tried: list[Endpoint[ConnectionT]], connection: ConnectionT | None, now: float
    ) -> None:
        """Record a connect. If it made a ``connection``, that is to the last endpoint ``tried``."""
        self._failed_connects_in_a_row += not tried[0].failed_connects
        if connection is not None:
            self._failed_connects_in_a_row = 0
            *tried, reached = tried
            self._adopt(reached, connection)
        for endpoint in tried:
            was_unreachable = endpoint.unreachable
            endpoint.note_failed_connect(now)
            if endpoint.unreachable and not was_unreachable and self._is_news(endpoint):
                self.news.append(News("ejected", endpoint.address, UNREACHABLE))
        self._recall_if_none_is_left()

    def retire_all(self, endpoint: Endpoint[ConnectionT], reason: str) -> None:
        self.to_retire += [(connection, reason) for connection in endpoint.connections]
        endpoint.connections.clear()

    def wipe_records(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.fault, endpoint.ejected, endpoint.record = None, False, Record()

    def forget(self, connection: ConnectionT) -> None:
        """Take note that a connection is closed."""
        if (endpoint := self.homes.pop(connection, None)) is not None:
            endpoint.connections.pop(connection, None)

    def _adopt(self, endpoint: Endpoint[ConnectionT], connection: ConnectionT) -> None:
        if endpoint.unreachable and self._is_news(endpoint):
            self.news.append(News("readmitted", endpoint.address, None))
        self.homes[connection] = endpoint
        endpoint.note_connection(connection)
        if endpoint.ejected:
            self.retire_all(endpoint, "ejected")
        elif self._endpoints.get(endpoint.target) is not endpoint:
            self.retire_all(endpoint, "no longer an endpoint")
        elif not self._is_in_family(endpoint):
            in_use = any(each.connections for each in self.members if self._is_in_family(each))
            if endpoint.listed and not in_use:
                self._ipv6 = endpoint.is_ipv6
            self._list_members()

    def _recall_if_none_is_left(self) -> None:
        listed = [each for each in self.members if each.listed and self._is_in_family(each)]
        if not any(endpoint.usable for endpoint in listed):
            for endpoint in listed:
                if endpoint.ejected:
                    endpoint.begin_probe()

    def _list_members(self) -> None:
        endpoints = self._endpoints.values()
        self.members = [each for each in endpoints if self._is_in_family(each) or each.connections]

    def _is_in_family(self, endpoint: Endpoint[ConnectionT]) -> bool:
        return self._ipv6 in (None, endpoint.is_ipv6)

    def _is_sound(self, endpoint: Endpoint[ConnectionT]) -> bool:
        doubtful = endpoint.failed_connects or endpoint.ejected
        return endpoint.listed and self._is_in_family(endpoint) and not doubtful

    def _is_news(self, endpoint: Endpoint[ConnectionT]) -> bool:
        return len(self.members) > 1 and self._is_in_family(endpoint) and endpoint.fault is None
