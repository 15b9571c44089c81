"""Noticing a server that sends frames which get nobody anywhere."""

from time import monotonic

#: Frames a second that a server may send for no reason that can be seen.
FREE_FRAMES = 2000


class Allowance:
    """Each frame is paid for. Work that gives a server a reason to send frames earns more."""

    __slots__ = ("_earned_before", "_ends", "_spent", "earned")

    def __init__(self) -> None:
        #: In frames, during the present second. It also counts for the next.
        self.earned = 0
        self._earned_before = self._spent = 0
        self._ends = 0.0

    def spend(self, frames: int) -> bool:
        """Pay for ``frames``, and say whether there was enough."""
        self._spent += frames
        enough = self._spent <= FREE_FRAMES + self.earned + self._earned_before
        if (now := monotonic()) > self._ends:
            self._ends = now + 1
            self._earned_before, self.earned, self._spent = self.earned, 0, 0
        return enough
