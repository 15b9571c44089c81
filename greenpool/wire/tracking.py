"""A gevent socket that knows whether its last exchange was finished."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gevent.socket import socket

from greenpool.wire.tcp import set_user_timeout

_SENDS = ("send", "sendall", "sendto", "sendmsg", "sendfile", "write")
_READS = ("recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into", "read")


class Activity:
    """What has been done with a socket."""

    __slots__ = ("altered", "options", "unanswered", "unfinished", "user_timeout")

    def __init__(self) -> None:
        #: Calls that are still blocked, that failed or were interrupted, or that ended the stream.
        self.unfinished = 0
        #: Something was sent after the last read.
        self.unanswered = False
        #: Its timeout or one of its options was changed.
        self.altered = False
        #: What each option was before the borrower set it. ``None`` until the socket is pooled.
        self.options: dict[tuple[int, int], bytes | None] | None = None
        self.user_timeout = float("inf")


def _track(method: Callable[..., Any], sends: bool) -> Callable[..., Any]:
    def tracked(self: TrackedSocket, *args: Any, **kwargs: Any) -> Any:
        activity = self.activity
        activity.unanswered |= sends
        activity.unfinished += 1
        try:
            result = method(self, *args, **kwargs)
        except OSError:
            # A read that would block is no failure, and a real one shows in a poll. A send
            # may have left half a message behind.
            if self.timeout == 0 and not sends:
                activity.unfinished -= 1
            raise
        activity.unfinished -= 1
        if sends or result:
            activity.unanswered = sends
        return result

    tracked.__name__ = method.__name__
    tracked.__doc__ = method.__doc__
    return tracked


class TrackedSocket(socket):
    """Records its I/O in ``activity``. A TLS variant derives from it through :func:`track_io`."""

    if TYPE_CHECKING:
        closed: bool

        def pending(self) -> int: ...

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.activity = Activity()
        super().__init__(*args, **kwargs)

    def settimeout(self, howlong: float | None) -> None:
        """Set the timeout for this loan. ``math.inf`` is the same as ``None``."""
        seconds = float("inf") if howlong is None else howlong
        super().settimeout(None if seconds == float("inf") else seconds)
        self.activity.altered = True
        if seconds > self.activity.user_timeout:
            set_user_timeout(self, seconds)

    def setblocking(self, flag: bool) -> None:
        self.settimeout(None if flag else 0.0)

    def setsockopt(self, level: int, name: int, *value: Any) -> None:
        """Set an option for this loan."""
        options = self.activity.options
        if options is not None and (level, name) not in options:
            options[level, name] = self._option(level, name)
            self.activity.altered = True
        super().setsockopt(level, name, *value)

    def put_options_back(self) -> bool:
        """Undo the borrower's ``setsockopt`` calls, and say whether that worked."""
        options, self.activity.options = self.activity.options or {}, {}
        for (level, name), value in options.items():
            if value is None:
                return False
            with suppress(OSError):
                super().setsockopt(level, name, value)
            if self._option(level, name) != value:  # Linux doubles a buffer's size, for example
                return False
        return True

    def _option(self, level: int, name: int) -> bytes | None:
        try:
            return self.getsockopt(level, name, 256)
        except OSError:
            return None

    def shutdown(self, how: int) -> None:
        self.activity.unfinished += 1
        super().shutdown(how)

    def dup(self) -> Any:
        self.activity.unfinished += 1  # what is done through the copy cannot be seen
        return super().dup()


def track_io(kind: type[TrackedSocket], base: type[socket]) -> None:
    """Give ``kind`` a tracked version of each I/O method that ``base`` has."""
    for name in (*_SENDS, *_READS):
        if hasattr(base, name):
            setattr(kind, name, _track(getattr(base, name), sends=name in _SENDS))


track_io(TrackedSocket, socket)
