"""One request, as middleware and auth functions see it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, NoReturn

import gevent

from greenpool.http.bodies import Upload, as_body
from greenpool.http.errors import InvalidRequest, Phase, RequestTimeout
from greenpool.http.headers import Headers, HeaderValues, Lines, merge
from greenpool.http.urls import url_text
from greenpool.hubs import for_timer
from greenpool.wire.messages import token
from greenpool.wire.origins import Origin, encode_target, split_url

#: It is given a :class:`Request`. The type is loose so that requests' auth objects fit.
type Signer = Callable[[Any], Any]


class Request:
    """A request that is about to be sent. Its method, URL, headers and body can be changed."""

    #: The ``time.monotonic()`` at which the call runs out of time, and the seconds that it had.
    deadline = math.inf
    timeout = math.inf
    #: The response is wanted as soon as its headers have come.
    stream = False
    #: How many requests the call has sent before this one, for redirects and retries.
    resend_count = 0
    #: It is going to an origin that the client's credentials are not meant for.
    foreign = False

    #: The scheme, host and port that it goes to.
    origin: Origin

    _method: str
    _target: str
    _lines: Lines
    _body: bytes | Upload | None = None
    _signer: Signer | None = None
    #: False for one that a program has made, until a call takes it on.
    _in_call = True

    def __init__(
        self, method: str, url: str, headers: HeaderValues | None = None, body: Any = None
    ) -> None:
        self._lines, self._in_call = {}, False
        self.method = method
        self._aim(url)
        self.body = body
        merge(self._lines, headers or ())

    @property
    def method(self) -> str:
        return self._method

    @method.setter
    def method(self, method: str) -> None:
        self._method = token(method, "method").upper()

    @property
    def url(self) -> str:
        """The whole URL. A password in one that is assigned moves to ``Authorization``."""
        return self.origin.key + self._target

    @url.setter
    def url(self, url: str) -> None:
        self._aim(url)

    @property
    def path_url(self) -> str:
        """The path and query, encoded."""
        return self._target

    @path_url.setter
    def path_url(self, target: str) -> None:
        self._target = encode_target(f"/{target.removeprefix('/')}")

    @property
    def headers(self) -> Headers:
        """Case-insensitive. ``Host`` and the body's length are added as it is sent."""
        view = Headers.__new__(Headers)
        view.lines = self._lines
        return view

    @headers.setter
    def headers(self, headers: HeaderValues | None) -> None:
        lines = Headers(headers or ()).lines
        self._lines.clear()
        self._lines.update(lines)

    @property
    def body(self) -> bytes | Upload | None:
        """Bytes, or an :class:`Upload` for a stream. It can be set to what ``data`` takes."""
        return self._body

    @body.setter
    def body(self, body: Any) -> None:
        if body is not self._body:
            self._body = as_body(body)
            self._lines.pop("content-length", None)

    def copy(self) -> Request:
        """Return a request that can be changed apart from this one. A stream is shared."""
        twin = Request.__new__(Request)
        twin._method, twin.origin, twin._target = self._method, self.origin, self._target
        twin._lines, twin._body, twin._signer = self._lines.copy(), self._body, self._signer
        twin.deadline, twin.timeout, twin.stream = self.deadline, self.timeout, self.stream
        twin.foreign, twin.resend_count = self.foreign, self.resend_count
        twin._in_call = self._in_call
        return twin

    __copy__ = copy

    def rewind(self) -> bool:
        """Make the body ready to be sent again. False: it is a stream that has been spent."""
        return not isinstance(self._body, Upload) or self._body.rewind()

    @contextmanager
    def time_limit(self, phase: Phase = "prepare") -> Iterator[None]:
        """Interrupt the block with ``RequestTimeout`` if it is still waiting at the deadline."""
        limit = gevent.Timeout(for_timer(self.deadline - monotonic()))
        try:
            with limit:
                yield
        except gevent.Timeout as error:
            if error is not limit:
                raise
            message = f"timed out after {self.timeout:g} s"
            raise RequestTimeout(message, self.origin.key, phase) from None

    def __repr__(self) -> str:
        path = self._target.partition("?")[0]  # a query may hold secrets
        return f"<Request {self._method} {self.origin.key}{path}>"

    # requests' auth objects call these two.

    def prepare_headers(self, headers: HeaderValues | None) -> None:
        self.headers = headers

    def register_hook(self, event: str, hook: object) -> NoReturn:
        message = "an auth that answers challenges, as Digest does, cannot work: use middleware"
        raise InvalidRequest(message, self.origin.key)

    def _aim(self, url: str) -> None:
        self.origin, self._target = split_url(url_text(url))
        if self.origin.credentials:
            self._lines["authorization"] = f"Authorization: {self.origin.credentials}\r\n"
