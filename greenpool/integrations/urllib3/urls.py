"""URLs that are normal already, which urllib3 and requests would take apart for nothing."""

import re
from typing import Any

import urllib3
from urllib3.util import Url

from greenpool.integrations.urllib3.hooks import Shortcut, Watch, stock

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


def _parse(url: Any) -> Any:
    if not (normal := type(url) is str and _encoding.untouched() and is_normal(url)):
        return stock.parse_url(url)
    scheme, host, port, _, path, query = normal.groups()
    return Url._make((scheme, None, host, port and int(port), path, query, None))


def _encode(target: Any) -> Any:
    normal = type(target) is str and _encoding.untouched() and _is_normal_target(target)
    return target if normal else stock._encode_target(target)


SHORTCUTS = (
    Shortcut(urllib3.poolmanager, "parse_url", _parse),
    Shortcut(urllib3.connectionpool, "_encode_target", _encode),
)
