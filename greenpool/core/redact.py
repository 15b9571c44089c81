"""Keeps passwords out of logs, errors and labels."""

from __future__ import annotations

import re
from urllib.parse import unquote

# People leave "@" and "/" unescaped in passwords, so a login with one runs to the last "@".
_LOGIN = re.compile(r"(?P<scheme>[\w+.:-]+://)?[^:/@]*(?::(?!//)(?P<password>.*))?@", re.S)
# In running text, only white space tells where a URI ends.
_QUOTED_LOGIN = re.compile(r"(?<=://)[^\s:/@]*:\S*@")
_SETTING = re.compile(
    r"(?P<name>(?:pass(?:word|wd)?|pwd|secret|token|key)\s*=\s*)"
    r"""(?P<value>'[^']*'|"[^"]*"|\{[^}]*\}|[^&;\s]+)""",
    re.IGNORECASE,
)


def redact(uri: str) -> str:
    """Return ``uri`` without its credentials, and with control characters escaped."""
    # Either kind may hold what looks like the other, so both are found before anything is cut.
    login = _LOGIN.match(uri)
    scheme, start = (login["scheme"] or "", login.end()) if login else ("", 0)
    for setting in _SETTING.finditer(uri):
        if setting.start() < start < setting.end():
            scheme, start = f"{scheme}***", setting.end()
    return printable(scheme + _hide_settings(uri[start:]))


def describe_error(error: BaseException, uri: str) -> str:
    """Return one line about ``error``, without ``uri``'s passwords or any that look like one."""
    try:
        text = str(error)
    except Exception:
        text = ""
    for secret in sorted(_secrets(uri), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _QUOTED_LOGIN.sub("", _hide_settings(text))
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def _hide_settings(text: str) -> str:
    return _SETTING.sub(r"\g<name>***", text)


def _secrets(uri: str) -> set[str]:
    """Return each password in ``uri``, in every spelling that an error might give it."""
    found = [setting["value"].strip("'\"{}") for setting in _SETTING.finditer(uri)]
    if login := _LOGIN.match(uri):
        found.append(login["password"] or "")
    return {spell(secret) for secret in found if secret for spell in (str, unquote, printable)}


def printable(text: str) -> str:
    """Escape what could forge a log line or drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
