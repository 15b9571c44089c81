"""URLs that are normal already, which urllib3 and requests would take apart for nothing."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from urllib3.util import Url

from greenpool.integrations.urllib3.hooks import is_original

#: No login, escape, dot segment or fragment, and nothing to quote or to put in lower case.
is_normal = re.compile(
    r"(?P<scheme>https?)://(?P<host>[a-z0-9][-a-z0-9_.]*)"
    r"(?::(?P<port>[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
    r"(?P<target>(?P<path>(?!//)(?:/(?!\.)[-\w.~!$&'()*+,=:@]*)+)"
    r"(?:\?(?P<query>[-\w.~!$&'()*+,;=:@/?]+))?)",
    re.ASCII,
).fullmatch


def parsing_quickly(stock: Callable[[str], Url]) -> Callable[[str], Url]:
    """Wrap urllib3's ``parse_url``, unless a program has put its own in that place."""

    @wraps(stock)
    def parse_url(url: Any) -> Url:
        if not (normal := type(url) is str and is_normal(url)):
            return stock(url)
        scheme, host, port, _, path, query = normal.groups()
        return Url._make((scheme, None, host, port and int(port), path, query, None))

    return parse_url if is_original(stock) else stock
