"""One request, ready to send, and the request that a redirect turns it into."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urljoin

from urllib3.util.request import ACCEPT_ENCODING

from greenpool.http.bodies import Upload, encode_body
from greenpool.http.errors import TransferError
from greenpool.http.headers import HeaderValues, Lines, merge
from greenpool.wire.messages import declared_length, field_line, split_fields
from greenpool.wire.origins import Origin, basic_credentials, encode_target, split_url

Auth = tuple[str | bytes, str | bytes]

REDIRECTS = frozenset({301, 302, 303, 307, 308})

#: Methods that servers expect a ``Content-Length`` with, even if it is 0.
WITH_BODY = frozenset({"POST", "PUT", "PATCH"})

_SECRET = ("authorization", "proxy-authorization", "cookie")
_ACCEPT_ENCODING = field_line("Accept-Encoding", ACCEPT_ENCODING)
_escape_high_bytes = re.compile(r"[\x80-\xff]+").sub


class Request:
    __slots__ = (
        "body",
        "cookies",
        "fields",
        "guarded",
        "home",
        "length",
        "lines",
        "method",
        "origin",
        "target",
    )

    def __init__(self, method: str, origin: Origin, target: str, lines: Lines, fields: str) -> None:
        self.method = method
        self.origin = origin
        #: The origin that the caller aimed at, and so the one that its credentials are for.
        self.home = origin
        #: A redirect has crossed a line that a cookie jar does not see.
        self.guarded = False
        self.target = target
        #: May be shared with the client, so it is replaced and never altered.
        self.lines = lines
        self.fields = fields
        self.body: bytes | Upload | None = None
        self.length: int | None = None
        self.cookies: Mapping[str, str] | None = None

    @property
    def url(self) -> str:
        return self.origin.key + self.target

    def furnish(
        self,
        headers: HeaderValues | None,
        auth: Auth | None,
        default_credentials: str | None,
        data: Any,
        json: Any,
        files: Any,
    ) -> None:
        """Add a call's own headers, credentials and body."""
        lines = self.lines.copy()
        body, content_type = encode_body(data, json, files)
        if content_type and "content-type" not in lines:
            lines["content-type"] = f"Content-Type: {content_type}\r\n"
        if default_credentials:
            lines["authorization"] = f"Authorization: {default_credentials}\r\n"
        if headers:
            merge(lines, headers)
            if "range" in lines and lines.get("accept-encoding") == _ACCEPT_ENCODING:
                del lines["accept-encoding"]  # a part of a compressed body cannot be decoded
        if auth:
            lines["authorization"] = field_line("Authorization", credentials_for(auth))
        if files and content_type:
            lines["content-type"] = _multipart_line(lines.get("content-type", ""), content_type)
        if not body:
            body = b"" if self.method in WITH_BODY else None
        self.body = body
        self.length = body.length if isinstance(body, Upload) else None
        if "content-length" in lines or "transfer-encoding" in lines:
            self._frame_as_told(lines)
        self.lines, self.fields = lines, "".join(lines.values())

    def rewind(self) -> bool:
        """Make ready to be sent again, if the body allows it."""
        return not isinstance(self.body, Upload) or self.body.rewind()

    def redirected(self, status: int, location: str) -> Request:
        """Return the request that follows a redirect, as browsers would make it."""
        location = _escape_high_bytes(lambda m: quote(m[0], encoding="latin-1"), location)
        try:
            if location[0] == "/" and location[:2] != "//":
                origin, target = self.origin, encode_target(location)
            else:
                origin, target = split_url(urljoin(self.url, location))
        except ValueError as error:
            raise TransferError(f"bad Location: {error}", self.origin.key, "redirect") from None
        lines = self.lines.copy()
        moved = origin.key != self.origin.key
        if moved:
            for name in (*_SECRET, "host"):
                lines.pop(name, None)
        if origin.credentials and origin is not self.origin:
            lines["authorization"] = f"Authorization: {origin.credentials}\r\n"
        becomes_get = (
            self.method != "HEAD" if status == 303 else status < 303 and self.method == "POST"
        )
        if becomes_get:
            lines = {name: line for name, line in lines.items() if not name.startswith("content-")}
        elif not self.rewind():
            message = f"a {status} asks for the body again, but it can be read only once"
            raise TransferError(message, self.origin.key, "redirect")
        method = "GET" if becomes_get else self.method
        following = Request(method, origin, target, lines, "".join(lines.values()))
        following.home = self.home
        following.guarded = origin.key != self.home.key and (
            (self.guarded and origin.host == self.origin.host)
            or _is_unseen_by_jar(self.origin, origin)
            or _is_unseen_by_jar(self.home, origin)
        )
        following.cookies = None if moved else self.cookies
        if not becomes_get:
            following.body, following.length = self.body, self.length
        return following

    def drop_cookies(self, set_cookies: list[str]) -> None:
        """Stop sending the caller's values for cookies that a redirect has just set or deleted."""
        stale = {value.partition("=")[0].strip() for value in set_cookies}
        given = self.cookies or {}
        if "cookie" in self.lines:  # which would shut the jar out
            self.lines = self.lines.copy()
            text = ";".join(value for _, value in split_fields(self.lines.pop("cookie")))
            self.fields = "".join(self.lines.values())
            pairs = (pair.strip().partition("=") for pair in text.split(";"))
            given = {name: value for name, _, value in pairs if name}
        self.cookies = {name: value for name, value in given.items() if name not in stale}

    def _frame_as_told(self, lines: Lines) -> None:
        """Take framing headers out of ``lines``: the protocol writes its own, to match the body."""
        length = lines.pop("content-length", None)
        coding = lines.pop("transfer-encoding", None)
        if coding is not None:
            if coding.partition(":")[2].strip().lower() != "chunked":
                raise ValueError("the only Transfer-Encoding that can be sent is chunked")
            self.length = None
            if not isinstance(self.body, Upload):
                self.body = Upload([self.body or b""])
        elif length is not None:
            self.length = declared_length(length)
            if not isinstance(self.body, Upload):
                self.body = self.body or b""
                if len(self.body) != self.length:
                    raise ValueError(
                        f"Content-Length is {self.length}, but the body has {len(self.body)} bytes"
                    )


def _multipart_line(given: str, implied: str) -> str:
    """The caller may choose another kind of multipart, but only the real boundary will do."""
    kind, *parameters = given.partition(":")[2].strip().split(";")
    if not kind.lower().startswith("multipart/"):
        return f"Content-Type: {implied}\r\n"
    kept = [each for each in parameters if not each.strip().lower().startswith("boundary=")]
    return f"Content-Type: {';'.join([kind, *kept, implied.partition(';')[2]])}\r\n"


def _is_unseen_by_jar(start: Origin, end: Origin) -> bool:
    """A jar tells hosts apart but not ports, and does not know that a hop has left TLS."""
    if start.scheme != end.scheme:
        return end.scheme == "http"
    return start.host == end.host and start.port != end.port


def credentials_for(auth: Auth) -> str:
    if not (
        isinstance(auth, (tuple, list))
        and len(auth) == 2
        and all(isinstance(part, (str, bytes)) for part in auth)
    ):
        raise TypeError("auth must be a (user, password) pair of strings")
    return basic_credentials(*auth)
