"""A client's cookies, on the standard library's jar."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from email.message import Message
from http.cookiejar import Cookie, CookieJar, DefaultCookiePolicy
from types import SimpleNamespace
from typing import Any
from urllib.request import Request

from greenpool.wire.messages import field_line
from greenpool.wire.origins import Origin

CookieValues = Mapping[str, str] | CookieJar

_find_unsendable = re.compile(r"[;\x00-\x1f\x7f]|[^\x00-\xff]").search
_MAX_REMEMBERED = 1024


def check_cookies(cookies: Mapping[str, Any]) -> dict[str, str]:
    """Return the cookies as text, refusing any that would read as more than one."""
    checked = {name: str(value) for name, value in cookies.items() if value is not None}
    for name, value in checked.items():
        if not name or "=" in name or _find_unsendable(name + value):
            raise ValueError(f"cookie {name!r} cannot be sent as it is: percent-encode it")
    return checked


class Cookies(CookieJar):
    """A cookie jar that can also be read and set by name.

    A cookie that is set by name belongs to no domain. It goes wherever a call is aimed, but like
    a password it does not follow a redirect to another origin.
    """

    def __init__(self, initial: CookieValues | None = None) -> None:
        super().__init__(
            DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain)
        )
        #: It has held a cookie. Until then, calls do no cookie work.
        self.used = False
        self._loose: dict[str, str] = {}
        # The standard jar takes longer than the rest of a call, so its answers are remembered
        # until a cookie changes or expires.
        self._paths: set[str] = set()
        self._answers: dict[tuple[str, str], list[str]] = {}
        self._good_until = math.inf
        self._last_stored: object = None
        if initial is not None:
            self.update(initial)

    def get(self, name: str, default: str | None = None) -> str | None:
        """Return the value of the cookie called ``name``, whatever its domain."""
        return self.get_dict().get(name, default)

    def get_dict(self) -> dict[str, str]:
        return self._loose | {c.name: c.value or "" for c in self if not c.is_expired()}

    def set(self, name: str, value: str) -> None:
        """Set a cookie by name, in place of any that have that name."""
        checked = check_cookies({name: value})
        self._remove(name)
        self._loose = self._loose | checked
        self.used = True

    def update(self, cookies: CookieValues) -> None:
        if isinstance(cookies, CookieJar):
            for cookie in cookies:
                self.set_cookie(cookie)
            cookies = cookies._loose if isinstance(cookies, Cookies) else {}
        for name, value in cookies.items():
            self.set(name, value)

    __setitem__ = set

    def __getitem__(self, name: str) -> str:
        return self.get_dict()[name]

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._remove(name)

    def __contains__(self, name: object) -> bool:
        return name in self.get_dict()

    def __len__(self) -> int:
        return super().__len__() + len(self._loose)

    def __repr__(self) -> str:
        return f"<Cookies {', '.join(self.get_dict())}>"  # the values may be secret

    __str__ = __repr__

    def set_cookie(self, cookie: Cookie) -> None:
        if not cookie.domain:  # requests' jars keep cookies that were set by name this way
            self.set(cookie.name, cookie.value or "")
            return
        super().set_cookie(cookie)
        self.used = True
        self._forget()

    def clear(
        self, domain: str | None = None, path: str | None = None, name: str | None = None
    ) -> None:
        if domain is None:
            self._loose = {}
        super().clear(domain, path, name)
        self._forget()

    def store(self, origin: Origin, target: str, set_cookies: list[str]) -> None:
        """Take a reply's ``Set-Cookie`` values."""
        # Many servers repeat theirs in every reply, and expiry has a grain of one second.
        folder = target.partition("?")[0].rpartition("/")[0]
        occasion = (origin.key, folder, set_cookies, int(time.time()))
        if occasion != self._last_stored:
            message = Message()
            for value in set_cookies:
                message.set_raw("Set-Cookie", value)
            reply: Any = SimpleNamespace(info=lambda: message)
            self.extract_cookies(reply, Request(origin.key + target))
            self._last_stored = occasion

    def line_for(
        self, origin: Origin, target: str, extra: Mapping[str, str] | None, *, first_party: bool
    ) -> str:
        """Return the ``Cookie`` header. ``extra`` overrides, and a server's beat loose ones."""
        stored = self._stored_for(origin, target)
        loose = self._loose if first_party else None
        if extra or loose:
            extra = extra or {}
            stored = [pair for pair in stored if pair.partition("=")[0] not in extra]
            names = {pair.partition("=")[0] for pair in stored}
            named = {**(loose or {}), **extra}.items()
            stored += [f"{name}={value}" for name, value in named if name not in names]
        return field_line("Cookie", "; ".join(stored)) if stored else ""

    def _stored_for(self, origin: Origin, target: str) -> list[str]:
        if (
            not self._answers
            or time.time() >= self._good_until
            or len(self._answers) > _MAX_REMEMBERED
        ):
            self.clear_expired_cookies()
            self._answers = {}
            self._paths = {cookie.path for cookie in self} - {"/"}
            self._good_until = min((c.expires for c in self if c.expires), default=math.inf)
        # Only a target that some cookie's own path might match needs an answer to itself.
        special = self._paths and ("%" in target or target.startswith(tuple(self._paths)))
        key = (origin.key, target.partition("?")[0] if special else "/")
        answers = self._answers
        if key not in answers:
            request = Request("".join(key))
            self.add_cookie_header(request)
            header = request.get_header("Cookie")
            answers[key] = header.split("; ") if header else []
        return answers[key]

    def _remove(self, name: str) -> None:
        self._loose = {key: value for key, value in self._loose.items() if key != name}
        for cookie in [cookie for cookie in self if cookie.name == name]:
            self.clear(cookie.domain, cookie.path, name)

    def _forget(self) -> None:
        self._answers = {}
        self._last_stored = None
