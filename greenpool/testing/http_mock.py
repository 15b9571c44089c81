"""Answers for a client's calls, with no network."""

import re
import socket
import ssl
from collections.abc import Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

import gevent

from greenpool.core.options import check_seconds
from greenpool.http import ConnectFailed, Request, RequestError, Response, Send, Upload, intercept
from greenpool.http.errors import FAILURES, translate
from greenpool.hubs import for_timer

_WHILE_CONNECTING = (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError)

type Url = str | re.Pattern[str]
type _Query = tuple[tuple[str, str], ...]


class UnexpectedRequest(AssertionError):
    """A mock has no answer for a request."""


@dataclass(frozen=True)
class _Matcher:
    """A method and a URL, in one spelling. A part that is ``None`` matches anything."""

    method: str | None
    origin: str | None = None
    path: str | None = None
    query: _Query | None = None
    pattern: re.Pattern[str] | None = None

    @classmethod
    def parse(cls, method: str, url: Url) -> _Matcher:
        verb = None if method == "*" else method.upper()
        if isinstance(url, re.Pattern):
            return cls(verb, pattern=url)
        is_path = url.startswith("/")
        request = Request("GET", f"http://any{url}" if is_path else url)
        path, query = _split(request)
        return cls(verb, None if is_path else request.origin.key, path, query or None)

    @property
    def vagueness(self) -> tuple[bool, ...]:
        return tuple(part is None for part in (self.path, self.query, self.origin, self.method))

    def matches(self, parts: tuple[str, str, str, _Query], request: Request) -> bool:
        method, origin, path, query = parts
        return (
            self.path in (None, path)
            and self.method in (None, method)
            and self.origin in (None, origin)
            and self.query in (None, query)
            and (self.pattern is None or bool(self.pattern.match(request.url)))
        )


def _split(request: Request) -> tuple[str, _Query]:
    path, _, query = request.path_url.partition("?")
    return unquote(path), tuple(sorted(parse_qsl(query, keep_blank_values=True)))


@dataclass
class _Route:
    shown: str
    #: Given in turn, and the last one from then on. ``None`` lets the request through.
    answers: list[Send | None] = field(default_factory=list)
    calls: int = 0


class HTTPMock:
    """Stands in for the network. A request that matches no answer raises UnexpectedRequest.

    In a ``with`` block it covers every client in the process. As a ``transport`` it covers one.
    """

    def __init__(self) -> None:
        #: Every request so far, as it would have been sent, with its body as bytes.
        self.calls: list[Request] = []
        self._routes: dict[_Matcher, _Route] = {}
        self._refusals: list[str] = []
        self._exits = ExitStack()

    def add(
        self,
        method: str,
        url: Url,
        status: int = 200,
        *,
        json: Any = None,
        content: bytes | str = b"",
        headers: Mapping[str, str] | list[tuple[str, str]] | None = None,
        delay: float = 0.0,
        error: BaseException | type[BaseException] | None = None,
        respond: Send | None = None,
    ) -> None:
        """Answer ``method`` and ``url`` with a reply, an ``error``, or ``respond(request)``."""
        check_seconds("delay", delay, zero=True)
        if not isinstance(content, (bytes, str)):
            raise TypeError("content must be bytes or text: use json, or respond for a stream")
        reply = partial(Response, status, headers=headers, content=content, json=json)
        reply()  # so that a mistake is raised here
        has_reply = (status, json, content, headers) != (200, None, b"", None)
        if has_reply + (error is not None) + (respond is not None) > 1:
            raise TypeError("give a reply, an error or respond, and only one of them")

        def answer(request: Request) -> Response:
            if delay:
                with request.time_limit("headers"):
                    gevent.sleep(for_timer(delay))
            if error is not None:
                raise _as_raised_by_a_client(error, request)
            return reply() if respond is None else respond(request)

        self._route(method, url).answers.append(answer)

    def pass_through(self, method: str, url: Url) -> None:
        """Let these requests go on to the real server."""
        self._route(method, url).answers.append(None)

    def __call__(self, request: Request, send: Send | None = None) -> Response:
        """Answer one request. Yields only for a delay, or if the answer does."""
        if isinstance(request.body, Upload):
            request.body = request.body.read()
        self.calls.append(request.copy())
        parts = (request.method, request.origin.key, *_split(request))
        matching = [matcher for matcher in self._routes if matcher.matches(parts, request)]
        if matching:
            route = self._routes[min(matching, key=lambda matcher: matcher.vagueness)]
            route.calls += 1
            if answer := route.answers[min(route.calls, len(route.answers)) - 1] or send:
                return answer(request)
        known = ", ".join(route.shown for route in self._routes.values()) or "nothing"
        self._refusals.append(f"no answer for {request.method} {request.url}; it answers {known}")
        raise UnexpectedRequest(f"the mock has {self._refusals[-1]}")

    def __enter__(self) -> Self:
        self._exits.enter_context(intercept(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Raise for a refused request, in case the code under test swallowed the first error."""
        self._exits.close()
        refusals, self._refusals = self._refusals, []
        if refusals and error is None:
            raise UnexpectedRequest(f"the mock had {refusals[0]}")

    def _route(self, method: str, url: Url) -> _Route:
        shown = f"{method} {url if isinstance(url, str) else url.pattern}"
        return self._routes.setdefault(_Matcher.parse(method, url), _Route(shown))


def _as_raised_by_a_client(
    error: BaseException | type[BaseException], request: Request
) -> BaseException:
    """Turn a socket's error into the ``RequestError`` that it would cause in a real call."""
    origin = request.origin.key
    if not isinstance(error, BaseException):
        if issubclass(error, RequestError):
            phase: Any = "connect" if issubclass(error, ConnectFailed) else "headers"
            return error("the mock was told to fail", origin, phase)
        error = error()
    elif isinstance(error, RequestError):
        twin = copy(error)  # each call writes its own waits and attempts on it
        twin.__cause__ = error.__cause__
        return twin
    if isinstance(error, _WHILE_CONNECTING):
        failure = ConnectFailed(f"could not connect: {error!r}", origin, "connect")
        failure.__cause__ = error
        return failure
    if isinstance(error, FAILURES):
        return translate(error, origin, "headers", request.timeout, None)
    return error
