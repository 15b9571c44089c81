"""The body of a streamed response, and what it holds until that has arrived."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from time import monotonic
from typing import Any

from gevent import get_hub

from greenpool.core.token import Token
from greenpool.http.errors import FAILURES, RequestError, TransferError, translate
from greenpool.threads import thread_of
from greenpool.wire.decoding import decoded
from greenpool.wire.messages import Reply, join_within


class WireSource:
    """The body as it comes off the wire.

    Nothing that it holds refers back to the response, so a dropped response frees the token at
    once, with no wait for the collector.
    """

    def __init__(self, reply: Reply, token: Token[Any]) -> None:
        self._reply = reply
        self._token: Token[Any] | None = token
        self.peer: str | None = token.raw.peer
        self.encodings = reply.values("content-encoding")
        #: When the caller's present read must end.
        self.deadline = 0.0

    @property
    def complete(self) -> bool:
        return self._reply.complete

    def read(self) -> bytes:
        thread_of(get_hub())  # a thread that only reads must leave no event loop behind it
        data = self._reply.read(self.deadline)
        if self._reply.complete:
            self.release()
        return data

    def release(self) -> None:
        token, self._token = self._token, None
        if token is not None:
            token.__exit__(None, None, None)


class IterableSource:
    """The body of a response that a program made. It is decoded already."""

    def __init__(self, pieces: Iterable[bytes | str]) -> None:
        self._pieces = filter(None, pieces)
        self._close = getattr(pieces, "close", None)
        self.peer: str | None = None
        self.encodings: list[str] = []
        self.deadline = 0.0
        self.complete = False

    def read(self) -> bytes:
        piece = next(self._pieces, b"")
        return piece.encode() if isinstance(piece, str) else piece

    def release(self) -> None:
        close, self._close = self._close, None
        if close is not None:
            close()


class Download:
    """Reads a body on demand. Each read has the call's whole timeout."""

    def __init__(
        self, source: WireSource | IterableSource, origin: str, timeout: float, max_body_size: float
    ) -> None:
        self.max_body_size = max_body_size
        self._origin = origin
        self._timeout = timeout
        self._source = source
        self._pieces: Iterator[bytes] = iter(
            decoded(iter(source.read, b""), source.encodings, source)
        )
        self._piece = b""
        self._offset = 0
        self._started = self._ended = False
        #: Why the rest of the body cannot be had.
        self._lost: str | None = None
        self._closers: Sequence[Callable[[], None]] = ()
        if source.complete:
            source.release()

    def read(self, size: int | None = None) -> bytes:
        """Return the next of the body, or ``b""`` at its end. May yield."""
        self._started = True
        if self._offset >= len(self._piece):
            self._piece, self._offset = self._next(), 0
        start = self._offset
        self._offset = start + size if size else len(self._piece)
        return self._piece[start : self._offset]

    def read_all(self) -> bytes:
        """Return the whole body. May yield."""
        if self._started:
            raise TransferError(self._lost or "the body was streamed already", self._origin, "body")
        try:
            return join_within(iter(self.read, b""), self.max_body_size)
        except FAILURES as error:
            self._give_up(str(error))
            raise self._translate(error)  # noqa: B904

    def close(self) -> None:
        self._give_up("the response was closed before its body was read")

    def let_go(self) -> None:
        """Hold no connection any longer. A body that has all arrived can still be read."""
        if not self._source.complete:
            self._give_up("the body was dropped when middleware or a retry gave up on it")

    def close_with(self, closers: Sequence[Callable[[], None]]) -> None:
        """Have ``closers`` called when this body ends, however it does."""
        self._closers = [*self._closers, *closers]
        if self._ended or self._lost is not None:
            self._release()

    def _next(self) -> bytes:
        if self._ended:
            return b""
        if self._lost is not None:
            raise TransferError(self._lost, self._origin, "body")
        self._source.deadline = monotonic() + self._timeout
        try:
            piece = next(self._pieces, b"")
        except BaseException as error:
            self._give_up("an earlier read of the body failed or was interrupted")
            if isinstance(error, FAILURES):
                raise self._translate(error)  # noqa: B904
            raise
        if not piece:
            self._ended = True
            self._release()
        return piece

    def _translate(self, error: BaseException) -> RequestError:
        return translate(error, self._origin, "body", self._timeout, self._source.peer)

    def _give_up(self, reason: str) -> None:
        self._lost = self._lost or reason
        self._release()

    def _release(self) -> None:
        closers, self._closers = self._closers, ()
        with ExitStack() as stack:
            for close in closers:
                stack.callback(close)
            self._source.release()
