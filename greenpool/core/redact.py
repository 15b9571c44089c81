"""Keeps passwords out of logs, errors and labels."""

import re
from urllib.parse import unquote

# People leave "@" and "/" unescaped in passwords, so a login with one runs to the last "@".
_LOGIN = re.compile(r"(?P<scheme>[\w+.:-]+://)?[^:/@]*(?::(?!//)(?P<password>.*))?@", re.S)
# In running text, only white space tells where a URI ends.
_QUOTED_LOGIN = re.compile(r"(?<=://)[^\s:/@]*:\S*(?=@)")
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
    return printable(scheme + _SETTING.sub(r"\g<name>***", uri[start:]))


def describe_error(error: BaseException, uri: str) -> str:
    """Return one line about ``error``, without ``uri``'s passwords or any that look like one."""
    try:
        text = str(error)
    except Exception:
        text = ""
    # Secrets may overlap, and hiding one would disguise the rest of another: find all, then cut.
    spans = [m.span() for secret in _secrets(uri) for m in re.finditer(re.escape(secret), text)]
    spans += [setting.span("value") for setting in _SETTING.finditer(text)]
    spans += [login.span() for login in _QUOTED_LOGIN.finditer(text)]
    text = _hide(text, spans)
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def _hide(text: str, spans: list[tuple[int, int]]) -> str:
    shown: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not shown:
            shown.append(text[position:start])
        position = max(position, end)
    return "***".join([*shown, text[position:]])


def _secrets(uri: str) -> set[str]:
    """Return each password in ``uri``, in every spelling that an error might give it."""
    found = [setting["value"].strip("'\"{}") for setting in _SETTING.finditer(uri)]
    if login := _LOGIN.match(uri):
        found.append(login["password"] or "")
    return {spell(secret) for secret in found if secret for spell in (str, unquote, printable)}


def printable(text: str) -> str:
    """Escape what could forge a log line or drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
