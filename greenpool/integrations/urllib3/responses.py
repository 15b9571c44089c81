"""Responses that give their connections back, even when they are dropped."""

import http.client
import io
import re
import socket
from collections.abc import Callable
from typing import Any

import urllib3

from greenpool.integrations.urllib3.sockets import SocketChannel
from greenpool.wire.errors import BadReply
from greenpool.wire.http1_reply import Http1Reply, is_interim
from greenpool.wire.urllib3_reply import Urllib3Response

_MAX_INTERIM_REPLIES = 100

_find_blank_line = re.compile(rb"\n\r?\n").search


class HTTPResponse(urllib3.HTTPResponse):
    """A response that ``http.client`` presents."""

    def __del__(self) -> None:
        connection: Any = getattr(self, "_connection", None)
        if connection is not None:
            connection.discard_soon()


class FastResponse(HTTPResponse, Urllib3Response):
    """A response that comes straight from the parser."""


class Replay(socket.SocketIO):
    """The socket's file, as ``http.client`` gets it: first what was read already, then the rest.

    The parser sees the rest too, through ``reply``, because it alone says where the reply ends.
    Without a ``reply``, ``http.client`` is on its own, and the connection is not used again.
    """

    def __init__(
        self, sock: Any, channel: SocketChannel, heard: bytes, reply: Http1Reply | None
    ) -> None:
        super().__init__(sock, "rwb")
        self._channel = channel
        self._heard = io.BytesIO(heard)
        self._reply = reply
        self._chunked = self._until_close = self._in_a_line = self._ended = False

    def __del__(self) -> None:
        """Leave closing to the response, whose own finalizer complains if this is closed first."""

    def open_response(
        self, kind: Callable[..., http.client.HTTPResponse], *args: Any, **kwargs: Any
    ) -> http.client.HTTPResponse:
        """Return a response of the class ``kind``, with the final head read. May yield."""
        self._skip_interim_replies()
        response = kind(*args, **kwargs)
        response.fp.close()
        response.fp = io.BufferedReader(self)
        for _ in range(_MAX_INTERIM_REPLIES):
            response.begin()
            # http.client takes the end of the connection for the blank line, and any interim
            # reply but 100 for the final one.
            if self._ended:
                raise BadReply("the connection ended in the middle of the headers")
            if response.status >= 200 or response.status == http.client.SWITCHING_PROTOCOLS:
                self._chunked = response.chunked
                self._until_close = response.length is None and not response.chunked
                if self._until_close:
                    self._channel.expect_end()
                return response
            response.headers = None  # type: ignore[assignment]
        raise BadReply(f"over {_MAX_INTERIM_REPLIES} interim replies")

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        if count := self._heard.readinto(view) or self._receive_into(view):
            self._in_a_line = view[count - 1] != ord("\n")
            return count
        # http.client would take the "0" of a size that was cut short for the last chunk's.
        if self._chunked and self._in_a_line:
            raise BadReply("the connection ended in the middle of a chunked body")
        self._ended = True
        return 0

    def _skip_interim_replies(self) -> None:
        """Spare ``http.client`` those that were read already: it is slow, and would not yield."""
        heard, start = self._heard.getvalue(), 0
        while is_interim(heard, start) and (blank := _find_blank_line(heard, start)):
            start = blank.end()
            self._channel.share_turn()
        self._heard.seek(start)

    def _receive_into(self, view: memoryview) -> int:
        reply = self._reply
        if reply is not None and reply.complete and reply.keep_alive:
            return 0  # the connection may be someone else's by now
        if self._until_close:  # only this kind of read tells a reset from the end
            self._heard = io.BytesIO(self._channel.recv())
            return self._heard.readinto(view)
        count = self._channel.recv_into(view)
        if count and reply is not None and not reply.complete:
            try:
                reply.feed(view[:count])  # type: ignore[arg-type]
            except BadReply:
                self._reply = None
            reply.pieces.clear()
        return count
