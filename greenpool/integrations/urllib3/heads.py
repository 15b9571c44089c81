"""The heads of requests: writing a plain one as urllib3 would, and checking one that it wrote."""

import re
from collections.abc import Mapping
from itertools import starmap
from typing import Any

import urllib3
from urllib3.util import SKIP_HEADER

from greenpool.wire.messages import field_line

_USER_AGENT = f"User-Agent: python-urllib3/{urllib3.__version__}\r\n"  # type: ignore[attr-defined]
#: For each common method, what urllib3 says of the length when there is no body.
_WITHOUT_A_BODY = {
    **dict.fromkeys(("GET", "HEAD", "DELETE", "OPTIONS"), ""),
    **dict.fromkeys(("POST", "PUT", "PATCH"), "Content-Length: 0\r\n"),
}

_is_plain_target = re.compile(r"/[\x21-\x7e]*").fullmatch
_find_special = re.compile(r"\n(?:transfer-encoding|expect|upgrade):").search
_find_framing = re.compile(r"\n(content-length|transfer-encoding):[ \t]*(.*?)[ \t]*\r").findall


def host_field(host: str, port: int, default_port: int) -> str:
    """Return the ``Host`` field, or nothing if the name is one for ``http.client`` to encode."""
    if not (host.isascii() and host.isprintable()) or any(mark in host for mark in " %["):
        return ""
    name = f"[{host}]" if ":" in host else host
    return f"Host: {name}\r\n" if port == default_port else f"Host: {name}:{port}\r\n"


def plain_fields(
    method: str, target: str, host: str, headers: Mapping[str, Any], body: bytes | None
) -> str | None:
    """Return the fields that urllib3 would send, or ``None`` if it has something to decide."""
    if method not in _WITHOUT_A_BODY or not (host and _is_plain_target(target)):
        return None
    try:
        given = "".join(starmap(field_line, _pairs_of(headers)))
    except TypeError, ValueError:
        return None
    lowered = "\n" + given.lower()
    if given and (SKIP_HEADER in given or _find_special(lowered)):
        return None
    own = "" if "\nhost:" in lowered else host
    if "\naccept-encoding:" not in lowered:
        own += "Accept-Encoding: identity\r\n"
    if "\ncontent-length:" not in lowered:
        own += _WITHOUT_A_BODY[method] if body is None else f"Content-Length: {len(body)}\r\n"
    elif not frames(lowered, len(body or b"")):
        return None
    return own + given if "\nuser-agent:" in lowered else own + _USER_AGENT + given


def _pairs_of(headers: Any) -> Any:
    """requests' and botocore's own mappings can give their fields without looking each one up."""
    library = type(headers).__module__
    if library == "requests.structures" and hasattr(headers, "_store"):
        return headers._store.values()
    if library == "botocore.awsrequest" and hasattr(headers, "_dict"):
        return zip(map(str, headers._dict), headers._dict.values(), strict=True)
    return headers.items()


def frames(lowered: str, length: int) -> bool:
    """Say whether a head, in lower case, tells the server where ``length`` bytes of body end."""
    framing = _find_framing(lowered)
    if not framing:
        return not length
    return framing in ([("content-length", str(length))], [("transfer-encoding", "chunked")])
