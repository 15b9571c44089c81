"""Looking for proxies and for ``.netrc``, which takes a third of an ordinary call.

Only the names of variables are remembered. Their values may be secrets, and are read each time.
"""

import os
import urllib.request
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from requests import sessions, utils

from greenpool.integrations.urllib3.hooks import Shortcut, stock, with_globals
from greenpool.integrations.urllib3.shortcuts.base import skipping, splits_cleanly

_urllib: Any = urllib.request
_scan = _urllib.getproxies_environment
_utils: Any = utils
_NETRC_FILES = (".netrc", "_netrc")
_environ: Any = os.environ
_HOME, _NETRC = map(_environ.encodekey, ("HOME", "NETRC"))
#: A process that has changed its user opens files as the new one.
_AS_OPEN_DOES = os.access in os.supports_effective_ids

_scanning = skipping("urllib.request.getproxies_environment")
_bypassing = skipping("requests.utils.should_bypass_proxies")
_looking = skipping("requests.utils.os.path.exists", "requests.utils.os.path.expanduser")

#: The names in the environment, as it stores them, and those of them that concern proxies.
_names: tuple[list[Any], list[str]] = ([], [])


def _proxy_variables() -> list[str]:
    global _names
    known, chosen = _names
    if (present := list(_environ._data)) != known:
        names = map(_environ.decodekey, present)
        chosen = [name for name in names if name.lower().endswith("_proxy")]
        _names = present, chosen
    return chosen


def _proxies() -> Any:
    # macOS and Windows also consult the system's settings, in a function of their own.
    return _scan_quickly() if stock.getproxies is _scan else stock.getproxies()


def _scan_quickly() -> Any:
    if _urllib.os.environ is not _environ:
        return _scan()
    if not (names := _proxy_variables()):
        return {}
    few = {
        name: value
        for name in (*names, "REQUEST_METHOD")  # which makes urllib distrust HTTP_PROXY
        if (value := _environ.get(name)) is not None
    }
    return with_globals(_scan, os=SimpleNamespace(environ=few))()


def _bypass(host: str, proxies: Any = None) -> Any:
    if proxies is None and _scanning.untouched():
        proxies = _scan_quickly()
    return stock.proxy_bypass(host, proxies)


def _proxies_for(url: str, no_proxy: Any = None) -> Any:
    usual = no_proxy is None and splits_cleanly(url) and _bypassing.untouched()
    if usual and not _utils.getproxies():
        return {}
    return stock.get_environ_proxies(url, no_proxy)


def _netrc_login(url: str, raise_errors: bool = False) -> Any:
    variables = _environ._data
    if (
        _utils.os.environ is not _environ
        or _utils.NETRC_FILES != _NETRC_FILES
        or _NETRC in variables
        or os.name != "posix"
        or not _looking.untouched()
        or not (home := variables.get(_HOME))
    ):
        return stock.get_netrc_auth(url, raise_errors)
    for path in _netrc_paths(home):
        if os.access(path, os.F_OK, effective_ids=_AS_OPEN_DOES):
            return stock.get_netrc_auth(url, raise_errors)
    return None


@lru_cache(maxsize=1)
def _netrc_paths(home: Any) -> list[str]:
    return [os.path.join(_environ.decodevalue(home), name) for name in _NETRC_FILES]


SHORTCUTS = (
    Shortcut(utils, "getproxies", _proxies),
    Shortcut(utils, "proxy_bypass", _bypass),
    Shortcut(sessions, "get_environ_proxies", _proxies_for),
    Shortcut(sessions, "get_netrc_auth", _netrc_login),
)
