"""Finding that a reply sets no cookie, and which of them a request gets."""

import re
import time
from functools import lru_cache
from http.cookiejar import Cookie, DefaultCookiePolicy
from typing import Any
from urllib.request import Request

from requests import adapters, models, sessions
from requests.cookies import RequestsCookieJar, create_cookie
from requests.structures import CaseInsensitiveDict

from greenpool.integrations.urllib3.hooks import Shortcut, stock
from greenpool.integrations.urllib3.responses import FastResponse
from greenpool.integrations.urllib3.shortcuts.base import skipping, splits_cleanly

#: Beyond this, the policy's own way of passing over whole domains is faster.
_MAX_DOMAINS = 16
_POLICY = DefaultCookiePolicy()

_JAR = "requests.cookies.RequestsCookieJar"
_extracting = skipping(f"{_JAR}.extract_cookies", f"{_JAR}.make_cookies")
_adding = skipping(f"{_JAR}.add_cookie_header", f"{_JAR}._cookie_attrs")
_choosing = skipping(
    "http.cookiejar.Cookie.is_expired",
    *(
        f"http.cookiejar.DefaultCookiePolicy.{name}"
        for name in vars(DefaultCookiePolicy)
        if "return_ok" in name
    ),
)

#: A URL's origin, if it has no login, and its path.
_split_url = re.compile(r"(https?://[-\w.:]+)(/[^?#]*)", re.ASCII).match


def _extract(jar: Any, request: Any, response: Any) -> None:
    if (
        type(jar) is RequestsCookieJar
        and type(response) is FastResponse
        and _extracting.untouched()
    ):
        file: Any = response._original_response
        # Once ``msg`` has been made, a hook may have added cookies to it.
        if file and "msg" not in vars(file) and "\nset-cookie" not in file.reply.lowered:
            return
    stock.extract_cookies_to_jar(jar, request, response)


def _header(jar: Any, request: Any) -> Any:
    chosen = None
    if type(jar) is RequestsCookieJar and splits_cleanly(request.url) and _adding.untouched():
        chosen = _choose(jar, request) if jar._cookies else []  # type: ignore[attr-defined]
    if chosen is None:
        return stock.get_cookie_header(jar, request)
    if not chosen:
        return None
    chosen.sort(key=lambda cookie: -len(cookie.path))
    return "; ".join([f"{cookie.name}={cookie.value}" for cookie in chosen])


def _choose(jar: Any, request: Any) -> list[Cookie] | None:
    """Return the cookies for a request, or ``None`` if anything about them is unusual."""
    policy, given, url = jar._policy, request.headers, _split_url(request.url)
    if type(policy) is not DefaultCookiePolicy or vars(policy) != vars(_POLICY):
        return None
    if url is None or type(given) is not CaseInsensitiveDict or len(jar._cookies) > _MAX_DOMAINS:
        return None
    if "host" in given._store or "cookie" in given._store or not _choosing.untouched():
        return None
    chosen, now = [], time.time()
    for domain, paths in jar._cookies.items():
        for path, cookies in paths.items():
            # The character after the cookie's path counts too, and may be a percent escape.
            start = url[1] + url[2][: 1 if path == "/" else len(path) + 3]
            for cookie in cookies.values():
                if not (_is_ordinary(cookie, now) and cookie.domain == domain):
                    return None
                if _goes_to(start, domain, path, bool(cookie.secure)):
                    chosen.append(cookie)
    return chosen


def _is_ordinary(cookie: Any, now: float) -> bool:
    return (
        type(cookie) is Cookie
        and type(cookie.name) is type(cookie.value) is str
        and cookie.version == 0
        and not cookie.port
        and (cookie.expires is None or cookie.expires > now)
    )


@lru_cache(maxsize=1024)
def _goes_to(url: str, domain: str, path: str, secure: bool) -> bool:
    """Ask the default policy about a blank cookie, so that nothing of a real one is remembered."""
    policy: Any = _POLICY
    request, blank = Request(url), create_cookie("", "", domain=domain, secure=secure)
    return bool(
        policy.domain_return_ok(domain, request)
        and policy.path_return_ok(path, request)
        and policy.return_ok_secure(blank, request)
        and policy.return_ok_domain(blank, request)
    )


SHORTCUTS = (
    Shortcut(adapters, "extract_cookies_to_jar", _extract),
    Shortcut(sessions, "extract_cookies_to_jar", _extract),
    Shortcut(models, "get_cookie_header", _header),
)
