"""Client spans, by OpenTelemetry's stable conventions for HTTP."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote_plus

from gevent import GreenletExit
from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider

from greenpool.http import Request, RequestError, Response, Send

_KNOWN_METHODS = frozenset(
    {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
)
_WAIT = "greenpool.connection.wait"


class Tracing:
    """Middleware that makes a span for each request, and passes the trace on in its headers.

    A query may hold a secret under any name, so only the values of ``show_params`` are recorded.
    """

    def __init__(
        self, *, tracer_provider: TracerProvider | None = None, show_params: Iterable[str] = ()
    ) -> None:
        if isinstance(show_params, str):
            raise TypeError(f"show_params must be a list of names, such as [{show_params!r}]")
        self._show_params = frozenset(show_params)
        self._tracer = trace.get_tracer("greenpool", tracer_provider=tracer_provider)

    def __call__(self, request: Request, send: Send) -> Response:
        """Send the request in a span. Yields. A streamed reply's span ends with its headers."""
        name = request.method if request.method in _KNOWN_METHODS else "HTTP"
        span = self._tracer.start_span(name, None, SpanKind.CLIENT, self._describe(request))
        previous = context.attach(trace.set_span_in_context(span))
        try:
            propagate.inject(request.headers)
            response = send(request)
            if span.is_recording():
                _record_response(span, response)
            return response
        except GreenletExit:  # the caller lost interest, which is no failure of the request
            raise
        except BaseException as error:
            _record_error(span, error)
            raise
        finally:
            context.detach(previous)
            span.end()

    def _describe(self, request: Request) -> dict[str, Any]:
        origin = request.origin
        attributes = {
            "http.request.method": request.method,
            "server.address": origin.host.strip("[]"),
            "server.port": origin.port,
            "url.full": self._without_secrets(request.url),
        }
        if request.method not in _KNOWN_METHODS:
            attributes["http.request.method"] = "_OTHER"
            attributes["http.request.method_original"] = request.method
        if request.resend_count:
            attributes["http.request.resend_count"] = request.resend_count
        return attributes

    def _without_secrets(self, url: str) -> str:
        start, _, query = url.partition("?")
        return f"{start}?{'&'.join(map(self._redact, query.split('&')))}" if query else url

    def _redact(self, parameter: str) -> str:
        name, _, value = parameter.partition("=")
        if unquote_plus(name) in self._show_params:
            return parameter
        # With no value, or only base64's padding, the name itself may be the secret.
        return f"{name}=REDACTED" if value.strip("=") else "REDACTED"


def _record_response(span: Span, response: Response) -> None:
    status = response.status_code
    attributes = _describe_peer(response.peer)
    attributes[_WAIT] = response.timings.wait
    attributes["http.response.status_code"] = status
    attributes["network.protocol.version"] = response.http_version.removeprefix("HTTP/").replace(
        "2.0", "2"
    )
    if status >= 400:
        attributes["error.type"] = str(status)
        span.set_status(StatusCode.ERROR)
    span.set_attributes(attributes)


def _record_error(span: Span, error: BaseException) -> None:
    kind = type(error)
    span.set_attribute(
        "error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    )
    if isinstance(error, RequestError):
        span.set_attributes(_describe_peer(error.peer))
        span.set_attribute(_WAIT, error._attempt_waited or 0.0)
        span.set_status(StatusCode.ERROR, f"the call failed in its {error.phase} phase")
    else:
        span.set_status(StatusCode.ERROR)


def _describe_peer(peer: str | None) -> dict[str, Any]:
    if not peer:
        return {}
    address, _, port = peer.rpartition(":")
    if address and port.isdecimal():
        return {"network.peer.address": address.strip("[]"), "network.peer.port": int(port)}
    return {"network.peer.address": peer}  # the path of a Unix socket
