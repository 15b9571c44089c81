"""Sending a client's calls to a WSGI app in this process."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import Any
from urllib.parse import unquote

from greenpool.http import Headers, Request, Response, Upload
from greenpool.wire.decoding import decoded

type App = Callable[[dict[str, Any], Any], Iterable[bytes]]


class WSGITransport:
    """A client's ``transport`` that calls ``app``, in the caller's own greenlet.

    What the app raises reaches the caller. ``environ`` is added to each request's.
    """

    def __init__(self, app: App, *, environ: dict[str, Any] | None = None) -> None:
        if not callable(app):
            raise TypeError(f"app must be a WSGI application, not a {type(app).__name__}")
        self._app = app
        self._environ = environ or {}

    def __call__(self, request: Request) -> Response:
        """Yields if the app does."""
        run = _Run(self._app, request)
        try:
            run.begin(_environ_for(request) | self._environ)
            code, _, reason = run.status.partition(" ")
            return Response(int(code), reason=reason, headers=run.headers, content=run)
        except BaseException:
            run.close()
            raise


class _Run:
    """One call of the app. Iterating gives its body, decoded."""

    def __init__(self, app: App, request: Request) -> None:
        self._app = app
        self._request = request.copy()  # whose deadline a stream moves on
        self._result: Iterable[bytes] = ()
        self._written: list[bytes] = []
        self._has_begun = False
        self.status = ""
        self.headers: list[tuple[str, str]] = []

    def begin(self, environ: dict[str, Any]) -> None:
        """Run the app as far as its headers. A generator gives them with its first piece."""
        with self._request.time_limit("headers"):
            self._result = self._app(environ, self._start_response)
            self._pieces = iter(self._result)
            if not self.status:
                self._advance(until=lambda: self.status)
        if not self.status:
            raise RuntimeError("the WSGI app never called start_response")
        self._has_begun = True

    def __iter__(self) -> Iterator[bytes]:
        if self._request.method == "HEAD" or self.status[:3] in ("204", "304"):
            return iter(())
        encodings = Headers(self.headers).getlist("content-encoding")
        return iter(decoded(self._body(), encodings, self._request))

    def close(self) -> None:
        result, self._result = self._result, ()
        if hasattr(result, "close"):
            result.close()

    def _body(self) -> Iterator[bytes]:
        request, has_more = self._request, True
        while has_more:
            if not self._written:
                if request.stream:  # each read of a stream has the call's whole timeout
                    request.deadline = monotonic() + request.timeout
                with request.time_limit("body"):
                    has_more = self._advance(until=lambda: request.stream)
            written, self._written[:] = self._written[:], []
            yield from written

    def _advance(self, until: Callable[[], object]) -> bool:
        """Take pieces from the app until there are enough. False: there are no more."""
        for piece in self._pieces:
            self._written.append(piece)
            if until():
                return True
        return False

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._has_begun:
            raise exc_info[1]
        self.status, self.headers = status, headers
        return self._written.append


def _environ_for(request: Request) -> dict[str, Any]:
    origin = request.origin
    body = request.body.read() if isinstance(request.body, Upload) else request.body
    path, _, query = request.path_url.partition("?")
    environ: dict[str, Any] = {
        "REQUEST_METHOD": request.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote(path, "latin-1"),
        "QUERY_STRING": query,
        "SERVER_NAME": origin.host,
        "SERVER_PORT": str(origin.port),
        "SERVER_PROTOCOL": "HTTP/1.1",
        "REMOTE_ADDR": "127.0.0.1",
        "HTTP_HOST": origin.key.partition("://")[2],
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": origin.scheme,
        "wsgi.input": io.BytesIO(body or b""),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": False,
        "wsgi.run_once": False,
    }
    for name, value in request.headers.items():
        key = name.upper().replace("-", "_")
        if key not in ("CONTENT_LENGTH", "TRANSFER_ENCODING"):
            environ[key if key == "CONTENT_TYPE" else f"HTTP_{key}"] = value
    if body is not None:
        environ["CONTENT_LENGTH"] = str(len(body))
    return environ
