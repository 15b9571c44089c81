"""Keeps passwords out of logs, errors and labels."""

from __future__ import annotations

import re
from urllib.parse import unquote

# People leave "@" and "/" unescaped in passwords, so the match runs to the last "@".
_SECRETS = re.compile(
    r"^(?:[\w+.-]+://)?[^:/@]*:(?!//)(?P<userinfo>.+)(?=@)"
    r"|(?:password|passwd|pwd|secret|token)\s*=\s*(?P<setting>'[^']*'|[^&;\s]+)",
    re.IGNORECASE | re.DOTALL,
)
_USERINFO = re.compile(r"^([\w+.-]+://)?[^:/@]*(?::(?!//).*)?@", re.DOTALL)


def redact(uri: str) -> str:
    """Return ``uri`` without its credentials, and with control characters escaped."""
    uri = _USERINFO.sub(r"\1", uri)
    return printable(
        _SECRETS.sub(lambda m: m[0][: m.start(m.lastindex or 0) - m.start()] + "***", uri)
    )


def describe_error(error: BaseException, uri: str) -> str:
    """Return one line about ``error``, without any password that ``uri`` holds."""
    text = str(error)
    for match in _SECRETS.finditer(uri):
        secret = (match["userinfo"] or match["setting"]).strip("'")
        for spelling in {secret, unquote(secret)} - {""}:
            text = text.replace(spelling, "***")
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def printable(text: str) -> str:
    """Escape what could forge a log line or drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
