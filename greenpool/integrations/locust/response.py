"""What a user's request returns."""

import io
import json
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from types import TracebackType
from typing import Any, Self

from locust.exception import CatchResponseError, LocustError, ResponseError
from requests import PreparedRequest
from requests.structures import CaseInsensitiveDict
from urllib3 import HTTPHeaderDict

from greenpool.http import Cookies, RequestError, Response
from greenpool.http.bodies import encode_body
from greenpool.integrations.locust.errors import summarize
from greenpool.integrations.locust.text_bodies import has_text_body


class _Body(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)


class LocustResponse(Response):
    """A response that, under ``catch_response=True``, is judged in a ``with`` block."""

    #: The arguments of the ``request`` event. They can be changed inside the block.
    request_meta: dict[str, Any]
    #: Milliseconds spent waiting for a connection: the queue, and any connect.
    connection_wait: float
    #: Why the request failed, unless ``failure()`` is the reason.
    error: Exception | None = None
    #: Under ``rest()``, the parsed body.
    js: Any = None

    _event: Any
    _catching = False
    _entered = False
    _judged = False

    def success(self) -> None:
        """Count the request as a success, whatever its status."""
        self._judge(None)

    def failure(self, exc: object) -> None:
        """Count the request as a failure. ``exc`` is a message or an exception."""
        self._judge(exc if isinstance(exc, Exception) else CatchResponseError(exc))

    def raise_for_status(self) -> None:
        """Raise what the request counts as having failed with, if anything."""
        if (error := self.request_meta["exception"]) is not None:
            raise error

    def iter_content(
        self,
        chunk_size: int | None = None,
        decode_unicode: bool = False,
        *,
        decode_content: bool = False,
    ) -> Iterator[Any]:
        """Give the body as it arrives. ``decode_content`` is FastHttpUser's word for text."""
        if decode_unicode or decode_content:
            return super().iter_content(chunk_size, decode_unicode=True)
        return super().iter_content(chunk_size)

    @property
    def stream(self) -> Self:
        """FastHttpUser's name for the body as a file. The response itself is that file."""
        return self

    def read(self, size: int | None = None) -> bytes:
        """Return the next ``size`` bytes of the body, or all the rest. May yield."""
        return self._file.read(size)

    def readline(self) -> bytes:
        """Return the next line of the body, with its ending. May yield."""
        return self._file.readline()

    def release(self) -> None:
        """FastHttpUser's name for ``close``."""
        self.close()

    @cached_property
    def _file(self) -> io.BufferedIOBase:
        # It reads through a copy, since a cycle would keep a dropped stream's connection.
        return io.BufferedReader(_Body(copy(self).iter_content()))

    def __enter__(self) -> Self:
        if not self._catching:
            raise LocustError("to use a with block for a request, pass catch_response=True")
        self._entered = True
        return self

    def __exit__(  # type: ignore[override]
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        """Report the request, unless the block was cut short before it reached a verdict."""
        is_verdict = isinstance(error, ResponseError) and not self._judged
        if is_verdict:
            self.request_meta["exception"] = error
        if error is None or self._judged or is_verdict or error is self.error:
            self._event.fire(response=self, **self.request_meta)
        return is_verdict

    def _judge(self, error: Exception | None) -> None:
        if not self._entered:
            raise LocustError(
                "success() and failure() need catch_response=True and a with block:"
                " `with self.client.get(url, catch_response=True) as response:`"
            )
        self._judged = True
        self.request_meta["exception"] = error


def describe_request(
    method: str, url: str, headers: Mapping[str, str], options: Mapping[str, Any]
) -> PreparedRequest:
    """Return a request that failed, for logging. It lacks cookies, files and a signature."""
    request = PreparedRequest()
    request.method, request.url = method, url
    request.headers = CaseInsensitiveDict(headers)
    request.headers.update(options.get("headers") or {})
    data = options.get("data")
    if data is None or isinstance(data, (str, bytes, Mapping)):
        body: Any = encode_body(data, options.get("json"), None)[0]
        request.body = body.decode() if has_text_body(options) else body
    return request


class FailedResponse(LocustResponse):
    """Stands in for a reply that never came, or not whole: status 0, and no content."""

    ok = False
    is_redirect = False
    reason = text = http_version = ""
    encoding: Any = "utf-8"
    content: Any = None

    def __init__(self, request: PreparedRequest, error: RequestError, seconds: float) -> None:
        self.status_code = 0
        self._request = request  # type: ignore[assignment]
        self.error = summarize(error)
        self.peer, self.waited = error.peer, error.waited
        self._times = (error.waited, seconds - error.waited, 0.0)

    @property
    def headers(self) -> Any:
        return HTTPHeaderDict()

    trailers = headers

    @property
    def cookies(self) -> Cookies:
        return Cookies()

    def json(self, **options: Any) -> Any:
        """Raise the ``JSONDecodeError`` that an empty body would."""
        return json.loads("")

    def iter_content(self, *args: Any, **options: Any) -> Iterator[Any]:
        return iter(())
