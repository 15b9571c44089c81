"""URLs that are normal already, which urllib3 and requests would take apart for nothing."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import urllib3
from urllib3.util import Url

from greenpool.integrations.urllib3.hooks import Watch, is_original

_TARGET = (
    r"(?P<path>(?!//)(?:/(?!\.)[-\w.~!$&'()*+,=:@]*)+)(?:\?(?P<query>[-\w.~!$&'()*+,;=:@/?]+))?"
)
_is_normal_target = re.compile(_TARGET, re.ASCII).fullmatch
#: No login, escape, dot segment or fragment, and nothing to quote or to put in lower case.
is_normal = re.compile(
    r"(?P<scheme>https?)://(?P<host>[a-z0-9][-a-z0-9_.]*)"
    r"(?::(?P<port>[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
    rf"(?P<target>{_TARGET})",
    re.ASCII,
).fullmatch

_encoding = Watch("util.url._encode_invalid_chars", util=urllib3.util)


def parsing_quickly(stock: Callable[[str], Url]) -> Callable[[str], Url]:
    """Wrap urllib3's ``parse_url``, unless a program has put its own in that place."""

    @wraps(stock)
    def parse_url(url: Any) -> Url:
        if not (normal := type(url) is str and _encoding.untouched() and is_normal(url)):
            return stock(url)
        scheme, host, port, _, path, query = normal.groups()
        return Url._make((scheme, None, host, port and int(port), path, query, None))

    return parse_url if is_original(stock) else stock


def encoding_quickly(stock: Callable[[str], str]) -> Callable[[str], str]:
    """Wrap urllib3's ``_encode_target``, unless a program has put its own in that place."""

    @wraps(stock)
    def _encode_target(target: str) -> str:
        usual = type(target) is str and _is_normal_target(target) and _encoding.untouched()
        return target if usual else stock(target)

    return _encode_target if is_original(stock) else stock
