"""Which addresses belong to an origin, given what DNS or a function has said over time."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

#: A host and a port.
type Target = tuple[str, int]

#: Seconds for which an address stays after DNS last gave it, since an answer may be only a sample.
LINGER = 15.0
#: A name is rotating if more than a whole answer has been replaced within this many seconds.
ROTATION_WINDOW = 25.0


class Answer(NamedTuple):
    """What one lookup found."""

    targets: tuple[Target, ...]
    #: It is a name's addresses. Otherwise it is the user's own list, which is taken at its word.
    from_dns: bool


class Membership:
    """Tells an address that has left from one that a rotating name merely left out."""

    def __init__(self) -> None:
        self.answer = Answer((), from_dns=False)
        #: The name gives different addresses all the time, as S3's does. There is then no fixed
        #: set to spread over, and an address that it gave earlier is as good as the latest.
        self.rotating = False
        self._last_given: dict[Target, float] = {}
        #: When part of the answer was replaced, and how large a part.
        self._turnover: deque[tuple[float, float]] = deque()

    def update(self, answer: Answer, now: float, in_use: Collection[Target]) -> list[Target]:
        """Take in an answer, and return the members. ``in_use`` are those with connections."""
        old, new = set(self.answer.targets), set(answer.targets)
        if replaced := min(len(old - new), len(new - old)):
            self._turnover.append((now, replaced / len(new)))
        while self._turnover and self._turnover[0][0] <= now - ROTATION_WINDOW:
            self._turnover.popleft()
        # Replacing every replica once, as a deployment does, adds up to exactly 1.
        self.rotating = answer.from_dns and sum(part for _, part in self._turnover) > 1.5
        self.answer = answer
        self._last_given = {
            target: when
            for target, when in self._last_given.items()
            if (answer.from_dns and now - when < LINGER) or (self.rotating and target in in_use)
        } | dict.fromkeys(answer.targets, now)
        return list(self._last_given)
