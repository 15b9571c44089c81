"""Responses that give their connections back, even when they are dropped."""

from __future__ import annotations

import http.client
import io
from typing import Any

import urllib3

from greenpool.wire.urllib3_reply import Urllib3Response


class HTTPResponse(urllib3.HTTPResponse):
    """A response that ``http.client`` is reading."""

    def __del__(self) -> None:
        connection: Any = getattr(self, "_connection", None)
        if connection is not None:
            connection.give_back_soon()


class FastResponse(HTTPResponse, Urllib3Response):
    """A response that llhttp is reading."""


class _Replay(io.RawIOBase):
    """A socket's file, which starts with bytes that were read from the socket already."""

    def __init__(self, heard: bytes, sock: Any) -> None:
        self._heard = io.BytesIO(heard)
        self._sock = sock
        self._rest = sock.makefile("rb", 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        return self._heard.readinto(buffer) or self._rest.readinto(buffer)

    def fileno(self) -> int:
        return int(self._sock.fileno())

    def close(self) -> None:
        super().close()
        self._rest.close()


def replaying(heard: bytes, sock: Any, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
    """Return an ``http.client`` response that reads ``heard`` first."""
    response = http.client.HTTPResponse(sock, *args, **kwargs)
    response.fp.close()
    response.fp = io.BufferedReader(_Replay(heard, sock))
    return response
