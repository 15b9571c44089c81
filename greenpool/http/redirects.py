"""The request that a redirect asks for."""

import re
from urllib.parse import quote, urljoin

from greenpool.http.errors import TransferError
from greenpool.http.request import Request
from greenpool.http.response import Response
from greenpool.http.scope import Scope, is_within
from greenpool.wire.origins import Origin, encode_target, split_url

_escape_high_bytes = re.compile(r"[\x80-\xff]+").sub


def redirected(request: Request, response: Response, location: str, scope: Scope) -> Request:
    """Return the request that follows a redirect, as browsers would make it.

    ``request`` is as it was before middleware, cookies and signing, which are applied afresh.
    """
    answered = response.request
    origin, target = _resolve(answered, location)
    following = request.copy()
    following.origin, following._target = origin, target
    if not (is_within(request.origin, origin) or is_within(answered.origin, origin)):
        following._lines = scope.portable(request._lines)
        following._signer = None
        following.foreign = True
    if origin.credentials and origin is not answered.origin:
        following._lines["authorization"] = f"Authorization: {origin.credentials}\r\n"
    status, method = response.status_code, request._method
    if method != "HEAD" if status == 303 else status < 303 and method == "POST":
        following._method, following._body = "GET", None
        following._lines = {
            name: line
            for name, line in following._lines.items()
            if not name.startswith(("content-", "transfer-encoding"))
        }
    elif not request.rewind():
        message = f"a {status} asks for the body again, but it can be read only once"
        raise TransferError(message, answered.origin.key, "redirect")
    return following


def _resolve(answered: Request, location: str) -> tuple[Origin, str]:
    if not location.isascii():
        location = _escape_high_bytes(lambda m: quote(m[0], encoding="latin-1"), location)
    try:
        if location[0] == "/" and location[:2] != "//":
            return answered.origin, encode_target(location)
        return split_url(urljoin(answered.url, location))
    except ValueError as error:
        raise TransferError(f"bad Location: {error}", answered.origin.key, "redirect") from None
