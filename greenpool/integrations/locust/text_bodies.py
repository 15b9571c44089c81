"""Text and forms stay text in ``request.body``, as they do with Locust's own users."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from greenpool.http import Client, Request, Response
from greenpool.http.request import Signer


def has_text_body(options: Mapping[str, Any]) -> bool:
    data = options.get("data")
    if isinstance(data, (list, tuple)):  # pairs are a form, and anything else is a stream
        return bool(data) and isinstance(data[0], (list, tuple)) and not options.get("files")
    return isinstance(data, (str, Mapping)) and bool(data) and not options.get("files")


def send_text(client: Client, method: str, url: str, options: dict[str, Any]) -> Response:
    """Make a call that ``has_text_body``. Yields."""
    auth = options.get("auth") or client.auth
    if callable(auth):
        options = {**options, "auth": partial(_sign, auth)}
        return client.request(method, url, **options)
    response = client.request(method, url, **options)
    _show_as_text(response.request)
    return response


class _TextRequest(Request):
    """Its body reads as text, until bytes or a stream take its place."""

    @property
    def body(self) -> Any:
        return self._body.decode() if isinstance(self._body, bytes) else self._body

    @body.setter
    def body(self, body: Any) -> None:
        request: Request = self
        request.__class__ = Request
        request.body = body
        if isinstance(body, str):
            _show_as_text(request)


def _show_as_text(request: Request) -> Request:
    request.__class__ = _TextRequest
    return request


def _sign(signer: Signer, request: Request) -> Any:
    return signer(_show_as_text(request))
