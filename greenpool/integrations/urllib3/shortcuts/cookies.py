"""Finding that a reply sets no cookie, and that a request gets the same ones as the last."""

from __future__ import annotations

import re
import time
from http.cookiejar import Cookie, DefaultCookiePolicy
from operator import attrgetter
from typing import Any

from requests import adapters, models, sessions
from requests.cookies import RequestsCookieJar

from greenpool.integrations.urllib3.responses import FastResponse
from greenpool.integrations.urllib3.shortcuts.base import Shortcut

_MAX_REMEMBERED = 256
_DEFAULT_POLICY = vars(DefaultCookiePolicy())

_split_url = re.compile(r"(https?://[^/?#]+)(/[^?#]*)").match
#: All that the default policy reads of a cookie, and all that goes in the header.
_facts_of = attrgetter("name", "value", "domain", "domain_specified", "path", "port", "secure")

_headers: dict[tuple[Any, ...], str | None] = {}


def _extract(stock: Any, jar: Any, request: Any, response: Any) -> None:
    if type(jar) is RequestsCookieJar and type(response) is FastResponse:
        file: Any = response._original_response
        # Once ``msg`` has been made, a hook may have added cookies to it.
        if file and "msg" not in vars(file) and "\nset-cookie" not in file.reply.lowered:
            return
    stock(jar, request, response)


def _header(stock: Any, jar: Any, request: Any) -> Any:
    if type(jar) is not RequestsCookieJar:
        return stock(jar, request)
    if not jar._cookies:  # type: ignore[attr-defined]
        return None
    key = _deciding_facts(jar, request)
    if key is None:
        return stock(jar, request)
    try:
        return _headers[key]
    except KeyError:
        if len(_headers) >= _MAX_REMEMBERED:
            _headers.clear()
    _headers[key] = header = stock(jar, request)
    return header


def _deciding_facts(jar: Any, request: Any) -> tuple[Any, ...] | None:
    """Return all that the ``Cookie`` header depends on, or ``None`` if that is not so simple."""
    policy, given, url = jar._policy, request.headers._store, _split_url(request.url)
    if type(policy) is not DefaultCookiePolicy or vars(policy) != _DEFAULT_POLICY:
        return None
    if url is None or "host" in given or "cookie" in given:
        return None
    facts, longest, soon = [], 0, time.time() + 1
    for cookie in jar:
        if type(cookie) is not Cookie or cookie.version != 0:
            return None
        if cookie.expires is not None and cookie.expires <= soon:
            return None
        if cookie.path != "/":
            # The character after the cookie's path counts too, and may be a percent escape.
            longest = max(longest, len(cookie.path) + 3)
        facts.append(_facts_of(cookie))
    return url[1], url[2][:longest], *facts


_JAR = "requests.cookies.RequestsCookieJar"
_EXTRACTING = (f"{_JAR}.extract_cookies", f"{_JAR}.make_cookies")
_CHOOSING = (
    f"{_JAR}.add_cookie_header",
    *(
        f"http.cookiejar.DefaultCookiePolicy.{name}"
        for name in vars(DefaultCookiePolicy)
        if "return_ok" in name
    ),
)

SHORTCUTS = (
    Shortcut(adapters, "extract_cookies_to_jar", _extract, *_EXTRACTING),
    Shortcut(sessions, "extract_cookies_to_jar", _extract, *_EXTRACTING),
    Shortcut(models, "get_cookie_header", _header, *_CHOOSING),
)
