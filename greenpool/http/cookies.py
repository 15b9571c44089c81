"""A client's cookies, on the standard library's jar."""

import copy
import math
import re
import time
from collections.abc import ItemsView, Iterable, KeysView, Mapping, ValuesView
from contextlib import suppress
from email.message import Message
from http.cookiejar import Cookie, CookieJar, CookiePolicy, DefaultCookiePolicy
from http.cookies import Morsel
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.request import Request

from greenpool.wire.origins import Origin, origin_of

type CookieValues = Mapping[str, Any] | CookieJar

_find_unsendable = re.compile(r"[;\x00-\x08\x0a-\x1f\x7f]|[^\x00-\xff]").search
_MAX_REMEMBERED = 1024
_POLICY = DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain)
#: The attribute in which a cookie notes the origin that set it.
_SET_BY = "greenpool-origin"


def check_cookies(cookies: Mapping[str, Any]) -> dict[str, str]:
    """Return the cookies as text, refusing any that would read as more than one."""
    if not hasattr(cookies, "items"):
        raise TypeError(f"cookies must be a mapping or a jar, not {type(cookies).__name__}")
    checked = {_text(name): _text(value) for name, value in cookies.items() if value is not None}
    for name, value in checked.items():
        if not _is_sendable(name, value):
            raise ValueError(f"cookie {name!r} cannot be sent as it is: percent-encode it")
    return checked


def cookie_origin(origin: Origin, lines: Mapping[str, str]) -> Origin:
    """Return the origin that a request's cookies go by: a ``Host`` header names the real site."""
    if "host" in lines:
        with suppress(ValueError):
            return origin_of(f"{origin.scheme}://{lines['host'].partition(':')[2].strip()}")
    return origin


class _Parser(CookieJar):
    """Reads ``Set-Cookie``. The standard jar deletes as it reads, without asking its policy."""

    def parse(self, value: str, request: Request) -> list[Cookie]:
        """Return the cookies that ``value`` sets. One that it deletes has expired."""
        self._deleted: list[Cookie] = []
        message = Message()
        message.set_raw("Set-Cookie", value)
        reply: Any = SimpleNamespace(info=lambda: message)
        return [*self.make_cookies(reply, request), *self._deleted]

    def clear(self, domain: Any = None, path: Any = None, name: Any = None) -> None:
        where = (None, False, domain, domain.startswith("."), False, path, True)
        self._deleted.append(Cookie(0, name, "", *where, False, 0, False, None, None, {}))


class _Due(NamedTuple):
    """The cookies that match one URL."""

    #: Those that a domain owns, and those that were set by name alone.
    stored: list[Cookie]
    loose: list[Cookie]
    #: The ``Cookie`` header that has them all, which is what most calls send.
    line: str
    #: The values in it. A program can change a cookie's value without telling its jar.
    values: list[tuple[Cookie, str | None]]


class _Memo:
    """The standard jar takes longer than the rest of a call, so its answers are remembered."""

    def __init__(self, cookies: list[Cookie]) -> None:
        self.paths = tuple({cookie.path for cookie in cookies} - {"/"})
        self.good_until = min((c.expires for c in cookies if c.expires), default=math.inf)
        self.answers: dict[tuple[str, str], _Due] = {}


class Cookies(CookieJar):
    """A cookie jar that can also be read and set by name.

    A cookie that is set with no domain is treated as a password is: it stays with the client's
    base origin, or else with the origin that a call is aimed at.
    """

    _cookies_lock: Any
    _policy: CookiePolicy
    _memo: _Memo | None = None
    _last_stored: object = None

    def __init__(self, initial: CookieValues | None = None) -> None:
        super().__init__(getattr(initial, "_policy", _POLICY))
        #: It has held a cookie. Until then, calls do no cookie work.
        self.used = False
        if initial is not None:
            self.update(initial)

    def get(
        self,
        name: str,
        default: str | None = None,
        domain: str | None = None,
        path: str | None = None,
    ) -> str | None:
        return self.get_dict(domain, path).get(name, default)

    def get_dict(self, domain: str | None = None, path: str | None = None) -> dict[str, str]:
        """Return values by name. Where names clash, one with a domain beats one without."""
        found = sorted(self._find(domain, path), key=lambda cookie: bool(cookie.domain))
        return {cookie.name: cookie.value or "" for cookie in found if not cookie.is_expired()}

    def keys(self) -> KeysView[str]:
        return self.get_dict().keys()

    def values(self) -> ValuesView[str]:
        return self.get_dict().values()

    def items(self) -> ItemsView[str, str]:
        return self.get_dict().items()

    def set(
        self,
        name: str,
        value: Any,
        *,
        domain: str | None = None,
        path: str | None = None,
        secure: bool = False,
        expires: int | None = None,
    ) -> None:
        """Replace the cookies called ``name``, within ``domain`` and ``path`` if they are given.

        A ``value`` of ``None`` only removes them.
        """
        checked = check_cookies({name: value})
        with self._cookies_lock:
            for old in self._find(domain or None, path):
                if old.name == name:
                    self.clear(old.domain, old.path, name)
            for name, value in checked.items():
                scope = f".{domain.lower().lstrip('.')}" if domain else ""
                where = (None, False, scope, bool(scope), False, path or "/", True)
                self.set_cookie(
                    Cookie(0, name, value, *where, secure, expires, not expires, None, None, {})
                )

    def update(self, cookies: CookieValues) -> None:
        if isinstance(cookies, CookieJar):
            for cookie in list(cookies):
                self.set_cookie(cookie)
        else:
            check_cookies(cookies)
            for name, value in cookies.items():
                self.set(name, value)

    def pop(self, name: str, *default: Any) -> Any:
        value = self.get_dict().pop(name, *default)
        self.set(name, None)
        return value

    def copy(self) -> Cookies:
        return Cookies(self)

    def __setitem__(self, name: str, value: Any) -> None:
        self.set(name, value)

    def __getitem__(self, name: str) -> str:
        return self.get_dict()[name]

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self.set(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self.get_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cookies, (), (self._policy, list(self))

    def __setstate__(self, state: tuple[CookiePolicy, Iterable[Cookie]]) -> None:
        self._policy, cookies = state
        for cookie in cookies:
            self.set_cookie(cookie)

    def __repr__(self) -> str:
        return f"<Cookies {', '.join(self.get_dict())}>"  # the values may be secret

    __str__ = __repr__

    def set_cookie(self, cookie: Cookie) -> None:
        check_cookies({cookie.name: cookie.value or ""})
        with self._cookies_lock:
            super().set_cookie(_with_usable_domain(cookie))
            self.used = True
            self._forget()

    def set_policy(self, policy: CookiePolicy) -> None:
        super().set_policy(policy)
        self._forget()

    def clear(
        self, domain: str | None = None, path: str | None = None, name: str | None = None
    ) -> None:
        with self._cookies_lock:
            super().clear(domain, path, name)
            self._forget()

    def store(self, origin: Origin, target: str, set_cookies: list[str]) -> None:
        """Take a reply's ``Set-Cookie`` values."""
        # Many servers repeat theirs in every reply, and expiry has a grain of one second.
        folder = target.partition("?")[0].rpartition("/")[0]
        occasion = (origin.key, folder, set_cookies, int(time.time()))
        if occasion == self._last_stored:
            return
        request = Request(origin.key + target)
        parser = _Parser(self._policy)
        with self._cookies_lock:
            for value in set_cookies:
                for cookie in parser.parse(value, request):
                    if cookie.domain.lstrip(".") == origin.host:
                        cookie = _with_usable_domain(cookie)
                    cookie.set_nonstandard_attr(_SET_BY, origin.key)
                    if _is_sendable(cookie.name, cookie.value or ""):
                        self.set_cookie_if_ok(cookie, request)
            self.clear_expired_cookies()
            self._last_stored = occasion

    def values_for(self, origin: Origin, target: str) -> dict[str, str]:
        """Return, by name, what a call that is aimed at this URL would send."""
        stored, loose, *_ = self._due(origin, target)
        return {cookie.name: cookie.value or "" for cookie in (*loose, *reversed(stored))}

    def line_for(
        self,
        origin: Origin,
        target: str,
        extra: Mapping[str, str] | None,
        *,
        first_party: bool,
        own_only: bool,
    ) -> str:
        """Return the ``Cookie`` header. ``extra`` overrides, and a server's beat loose ones.

        ``own_only`` leaves out every stored cookie that this very origin did not set.
        """
        stored, loose, line, values = self._due(origin, target)
        if first_party and not (extra or own_only):
            for cookie, value in values:
                if cookie.value is not value:
                    self._forget()
                    break
            else:
                return line
        if own_only:
            stored = [c for c in stored if c.get_nonstandard_attr(_SET_BY) == origin.key]
        return _line(stored, loose if first_party else [], extra or {})

    def _due(self, origin: Origin, target: str) -> _Due:
        memo = self._memo
        if memo is None or time.time() >= memo.good_until or len(memo.answers) > _MAX_REMEMBERED:
            with self._cookies_lock:
                self.clear_expired_cookies()
                memo = self._memo = _Memo(list(self))
        # Only a target that some cookie's own path might match needs an answer to itself.
        special = memo.paths and ("%" in target or target.startswith(memo.paths))
        key = (origin.key, target.partition("?")[0] if special else "/")
        due = memo.answers.get(key)
        if due is None:
            due = memo.answers[key] = self._match(Request("".join(key)))
        return due

    def _match(self, request: Request) -> _Due:
        policy = self._policy
        with self._cookies_lock:
            policy._now = int(time.time())  # type: ignore[attr-defined]
            cookies = [c for c in self if policy.path_return_ok(c.path, request)]
            cookies.sort(key=lambda cookie: -len(cookie.path))
            owned = [c for c in cookies if c.domain and policy.domain_return_ok(c.domain, request)]
            stored = [c for c in owned if policy.return_ok(c, request) and _is_for_host(c, request)]
        loose = [c for c in cookies if not c.domain and (request.type == "https" or not c.secure)]
        return _Due(stored, loose, _line(stored, loose, {}), [(c, c.value) for c in stored + loose])

    def _find(self, domain: str | None, path: str | None) -> list[Cookie]:
        host = (domain or "").lower().lstrip(".")
        with self._cookies_lock:
            return [
                cookie
                for cookie in self
                if (domain is None or cookie.domain.lstrip(".") in (host, f"{host}.local"))
                and path in (None, cookie.path)
            ]

    def _forget(self) -> None:
        self._memo = self._last_stored = None


def _line(stored: list[Cookie], loose: list[Cookie], extra: Mapping[str, str]) -> str:
    if loose:
        names = {cookie.name for cookie in stored}
        stored = stored + [cookie for cookie in loose if cookie.name not in names]
    pairs = [
        cookie.name if cookie.value is None else f"{cookie.name}={cookie.value}"
        for cookie in stored
        if cookie.name not in extra
    ]
    pairs += [f"{name}={value}" for name, value in extra.items()]
    return f"Cookie: {'; '.join(pairs)}\r\n" if pairs else ""


def _is_for_host(cookie: Cookie, request: Request) -> bool:
    """A cookie that named no domain is for its host alone, which the standard policy forgets."""
    name = origin_of(request.full_url).host
    return cookie.domain_specified or cookie.domain.lstrip(".") in (name, f"{name}.local")


def _with_usable_domain(cookie: Cookie) -> Cookie:
    """The standard jar knows a host with no dot, such as localhost, only as ``host.local``."""
    host = cookie.domain.lstrip(".")
    if host and "." not in host:
        cookie = copy.copy(cookie)
        cookie.domain, cookie.domain_specified = f"{host}.local", False
    return cookie


def _is_sendable(name: str, value: str) -> bool:
    return bool(name) and "=" not in name and not _find_unsendable(name + value)


def _text(value: object) -> str:
    if isinstance(value, Morsel):
        value = value.coded_value
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
