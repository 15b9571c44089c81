"""Which pools and origins get series of their own."""

import json
import re
from collections import Counter
from pathlib import Path

from greenpool.balancing import EndpointHealth

#: The values of ``pool`` and ``origin``.
type Labels = tuple[str, str]
#: Those, and then ``endpoint`` and ``state``.
type EndpointLabels = tuple[str, str, str, str]

#: Stands for every name, origin or endpoint beyond the limits.
OTHER = "(other)"
MAX_NAMES = 100
MAX_LENGTH = 200
#: How many of an origin's endpoints are named at one time.
MAX_ENDPOINTS = 50

_before_query = re.compile(r"[^?#]*")


class LabelLimits:
    """Admits the first ``MAX_NAMES`` names, and the first ``max_origins`` origins of each.

    Series outlive the worker that made them, so a limit for each process would be no limit.
    Workers therefore append their claims to one file. All read it in the same order, and
    so they agree without a lock.
    """

    def __init__(self, max_origins: float, claims_file: Path | None) -> None:
        self._max_origins = max_origins
        self._claims_file = claims_file
        self._origins: dict[str, set[str]] = {}

    def labels_for(self, name: str | None, origin: str) -> Labels:
        # Passwords are gone already, but a query may hold a secret under any name.
        name, origin = _fit(name or ""), _fit(_before_query.findall(origin)[0])
        if self._would_admit(name, origin):
            for claim in self._claim(name, origin):
                if self._would_admit(*claim):
                    self._origins.setdefault(claim[0], set()).add(claim[1])
        if name not in self._origins:
            return OTHER, OTHER
        return name, origin if origin in self._origins[name] else OTHER

    def _would_admit(self, name: str, origin: str) -> bool:
        origins = self._origins.get(name)
        if origins is None:
            return len(self._origins) < MAX_NAMES
        return origin not in origins and len(origins) < self._max_origins

    def _claim(self, name: str, origin: str) -> list[Labels]:
        """Enter a claim, and return every claim so far, oldest first."""
        if self._claims_file is None:
            return [(name, origin)]
        line = json.dumps([name, origin]).encode() + b"\n"
        with self._claims_file.open("a+b", buffering=0) as file:
            file.seek(0)
            if line not in file.readall():
                file.write(line)
            file.seek(0)
            whole_lines = file.readall().split(b"\n")[:-1]
        return [(claim[0], claim[1]) for claim in map(json.loads, whole_lines)]


def count_endpoints(labels: Labels, endpoints: list[EndpointHealth]) -> Counter[EndpointLabels]:
    """Count endpoints by address and state. If not all can be named, the unhealthy ones are."""
    named: set[str] = set()
    counts: Counter[EndpointLabels] = Counter()
    for one in sorted(endpoints, key=lambda one: (one.state == "healthy", one.address)):
        if len(named) < MAX_ENDPOINTS:
            named.add(one.address)
        counts[(*labels, _fit(one.address) if one.address in named else OTHER, one.state)] += 1
    return counts


def _fit(text: str) -> str:
    """One value that cannot be encoded would fail every scrape."""
    return text[:MAX_LENGTH].encode(errors="replace").decode()
