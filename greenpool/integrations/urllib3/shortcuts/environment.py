"""Looking for proxies and for ``.netrc``, which takes a third of an ordinary call."""

from __future__ import annotations

import os
import urllib.request
from itertools import repeat
from typing import Any, NamedTuple

from requests import sessions, utils

from greenpool.integrations.urllib3.shortcuts.base import Shortcut

_urllib: Any = urllib.request
_scan = _urllib.getproxies_environment
_utils: Any = utils
_NETRC_FILES = (".netrc", "_netrc")
_environ: Any = os.environ


class _Findings(NamedTuple):
    """What follows from one state of the environment."""

    variables: dict[Any, Any]
    proxies: dict[str, str]
    #: Where requests looks for a ``.netrc``, if the environment alone says so.
    netrc_paths: list[str]


_last = _Findings({None: None}, {}, [])


def _findings() -> _Findings:
    """Comparing the whole environment with a copy is far faster than reading it."""
    global _last
    found = _last
    while found.variables != _environ._data:  # again afterwards, since threads may change it
        variables = _environ._data.copy()
        chosen = _environ.get("NETRC")
        paths = [f"~/{name}" for name in _NETRC_FILES] if chosen is None else [chosen]
        paths = [os.path.expanduser(path) for path in paths if "HOME" in _environ]
        _last = found = _Findings(variables, _scan(), paths)
    return found


def _proxies(stock: Any) -> Any:
    # macOS and Windows also consult the system's settings, in a function of their own.
    return _findings().proxies.copy() if stock is _scan and os.environ is _environ else stock()


def _bypass(stock: Any, host: str, proxies: Any = None) -> Any:
    return stock(host, _proxies(_urllib.getproxies_environment) if proxies is None else proxies)


def _proxies_for(stock: Any, url: str, no_proxy: Any = None) -> Any:
    return stock(url, no_proxy) if _utils.getproxies() else {}


def _netrc_login(stock: Any, url: str, raise_errors: bool = False) -> Any:
    paths = (
        os.environ is _environ and _utils.NETRC_FILES == _NETRC_FILES and _findings().netrc_paths
    )
    if paths and not any(map(os.access, paths, repeat(os.F_OK))):
        return None
    return stock(url, raise_errors)


SHORTCUTS = (
    Shortcut(utils, "getproxies", _proxies),
    Shortcut(utils, "proxy_bypass", _bypass, "urllib.request.getproxies_environment"),
    Shortcut(sessions, "get_environ_proxies", _proxies_for, "requests.utils.should_bypass_proxies"),
    Shortcut(sessions, "get_netrc_auth", _netrc_login, "os.path.exists", "os.path.expanduser"),
)
