"""What one caller sends on a shared connection, and what it gets back."""

from typing import Any

from redis import exceptions

#: The errors with which EXEC ends a transaction. A cluster's redirections are among them.
_ENDS_TRANSACTION = (
    exceptions.ExecAbortError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.ClusterCrossSlotError,
)


class Exchange:
    """One caller's commands, which are sent with nobody else's between them, and their replies."""

    __slots__ = (
        "decode",
        "error",
        "missing",
        "over",
        "pieces",
        "replies",
        "since",
        "size",
        "waiter",
    )

    #: When it was sent or, until then, queued.
    since: float

    def __init__(self, pieces: list[bytes], size: int, count: int) -> None:
        #: What is to be sent. It is ``None`` once that has begun, or if the caller left first.
        self.pieces: list[bytes] | None = pieces
        self.size = size
        #: How many replies have yet to come.
        self.missing = count
        self.replies: list[Any] = []
        #: Whether hiredis turns its replies into text. The caller may choose while it is ``None``.
        self.decode: bool | None = None
        #: It has all its replies, or it has an ``error``, or its caller has left.
        self.over = False
        self.error: Exception | None = None
        self.waiter: Any = None


class Transaction(Exchange):
    """An exchange that begins with MULTI and ends with EXEC."""

    #: Whether the server took MULTI, after which it queues whatever comes until it takes EXEC.
    _began: bool | None = None

    def is_left_open_by(self, reply: object) -> bool:
        """Follow a reply that has just been counted, even if the caller has left."""
        refused = isinstance(reply, exceptions.RedisError)
        if self._began is None:
            self._began = not refused
        ended = not refused or isinstance(reply, _ENDS_TRANSACTION)
        return self._began and not self.missing and not ended
