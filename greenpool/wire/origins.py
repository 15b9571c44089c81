"""Splitting HTTP URLs into an origin and a request target."""

import base64
import re
import string
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote_to_bytes

from urllib3.exceptions import LocationParseError
from urllib3.util import Url, parse_url

DEFAULT_PORTS = {"http": 80, "https": 443}

#: The characters that stand for themselves in a path or a query.
_SAFE = (string.ascii_letters + string.digits + "-._~!$&'()*+,;=:@/?").encode()
_ESCAPED = [chr(byte) if byte in _SAFE else f"%{byte:02X}" for byte in range(256)]
#: Turns those into a letter and leaves the rest, so that ``isalnum`` can vouch for a target.
_SAFE_AS_LETTERS = bytes.maketrans(_SAFE, b"a" * len(_SAFE))
_find_stray_percent = re.compile(r"%(?![0-9A-Fa-f]{2})").search
_find_special = re.compile(rb"[%#\r\n\0]").search
_match_start = re.compile(r"[^/?#\\]*(?://[^/?#\\]*)?").match
_find_control = re.compile(r"[\r\n\0]").search
_is_host = re.compile(r"\[[\w:.%]+\]|[\w~-]{1,63}(?:\.[\w~-]{1,63})*\.?", re.ASCII).fullmatch


@dataclass(frozen=True, slots=True)
class Origin:
    """A scheme, a host and a port, and the credentials that came with them."""

    scheme: str
    #: In lower case and ASCII. An IPv6 address has its brackets.
    host: str
    port: int
    #: The one spelling that is shown and pooled under: no credentials, and no default port.
    key: str
    host_field: str
    #: A value for ``Authorization``.
    credentials: str | None

    def __repr__(self) -> str:
        return f"<Origin {self.key}>"


def split_url(url: str) -> tuple[Origin, str]:
    """Return a URL's origin and its encoded path and query."""
    start = _match_start(url)[0]  # type: ignore[index]
    return parse_origin(start), encode_target(url[len(start) :])


def origin_of(url: str) -> Origin:
    return parse_origin(_match_start(url)[0])  # type: ignore[index]


def encode_target(target: str) -> str:
    """Return a path and query as they are sent, with no fragment and no dot segments."""
    if target[:1] == "/" and "/." not in target:
        raw = target.encode("utf-8", "surrogatepass")
        if raw.translate(_SAFE_AS_LETTERS).isalnum():
            return target
        unsafe = raw.translate(None, _SAFE)
        if not (unsafe.strip(b"%") or _find_stray_percent(target)):
            return target
        if not _find_special(unsafe):  # urllib3 gives the same, in five times as long
            return raw.rstrip(b" ").decode("latin-1").translate(_ESCAPED)
    if not target:
        return "/"
    return _parse(f"http://host{target.rstrip(' ')}").request_uri


@lru_cache(maxsize=4096)
def parse_origin(start: str) -> Origin:
    """Parse what comes before a URL's path. No error repeats it, since it may hold a password."""
    parts = _parse(start.strip(" "))
    if parts.scheme not in DEFAULT_PORTS or "//" not in start:
        found = f", not {parts.scheme}://" if "//" in start and parts.scheme else ""
        raise ValueError(f"the URL must begin with http:// or https://{found}")
    if not parts.host or not _is_host(parts.host) or parts.port == 0:
        raise ValueError("the URL has no usable host and port")
    port = parts.port or DEFAULT_PORTS[parts.scheme]
    authority = parts.host if port == DEFAULT_PORTS[parts.scheme] else f"{parts.host}:{port}"
    credentials = None
    if parts.auth:
        user, _, password = parts.auth.partition(":")
        credentials = basic_credentials(unquote_to_bytes(user), unquote_to_bytes(password))
    key = f"{parts.scheme}://{authority}"
    return Origin(parts.scheme, parts.host, port, key, f"Host: {authority}\r\n", credentials)


def basic_credentials(user: str | bytes, password: str | bytes) -> str:
    pair = b":".join(part.encode() if isinstance(part, str) else part for part in (user, password))
    return f"Basic {base64.b64encode(pair).decode()}"


def _parse(url: str) -> Url:
    if control := _find_control(url):
        raise ValueError(f"a URL cannot hold {control[0]!r}")
    try:
        return parse_url(url)
    except LocationParseError:
        raise ValueError("the URL has a malformed host or port") from None
