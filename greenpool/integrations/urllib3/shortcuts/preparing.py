"""Copying headers a field at a time, and normalizing a URL that is normal already."""

import re
from collections import OrderedDict
from typing import Any

from requests import PreparedRequest, adapters, models, sessions
from requests.structures import CaseInsensitiveDict
from urllib3 import HTTPHeaderDict

from greenpool.integrations.urllib3.hooks import Shortcut, stock
from greenpool.integrations.urllib3.shortcuts.base import skipping, splits_cleanly
from greenpool.integrations.urllib3.urls import is_normal

_is_plain_field = re.compile(r"[-\w]+\n[!-~][ -~]*", re.ASCII).fullmatch

_SET_FIELD = "requests.structures.CaseInsensitiveDict.__setitem__"
_fields = skipping(_SET_FIELD)
_checking = skipping(_SET_FIELD, "requests.models.check_header_validity")
_targeting = skipping("requests.PreparedRequest.path_url.fget")
_normalizing = skipping(
    "requests.models.parse_url",
    "requests.models.requote_uri",
    "requests.models.urlencode",
    "requests.utils.quote",
    "requests.utils.unquote_unreserved",
    "requests.PreparedRequest._encode_params",
)


def _merge(request_setting: Any, session_setting: Any, dict_class: Any = OrderedDict) -> Any:
    if session_setting is None:
        return request_setting
    if type(request_setting) is dict:
        if type(session_setting) is dict and not (request_setting or session_setting):
            return dict_class()
        if type(session_setting) is dict_class is CaseInsensitiveDict and _fields.untouched():
            store = session_setting._store.copy()
            for name, value in request_setting.items():
                store[name.lower()] = (name, value)
            for key in [key for key, (_, value) in store.items() if value is None]:
                del store[key]
            return _holding(store)
    return stock.merge_setting(request_setting, session_setting, dict_class)


def _prepare_url(self: Any, url: Any, params: Any) -> None:
    normal = type(url) is str and type(params) in (dict, OrderedDict) and is_normal(url)
    if not (normal and type(self) is PreparedRequest and _normalizing.untouched()):
        stock.prepare_url(self, url, params)
    elif params and (query := self._encode_params(params)):
        self.url = f"{url}{'&' if normal['query'] else '?'}{query}"
    else:
        self.url = url


def _prepare_headers(self: Any, headers: Any) -> None:
    if type(headers) is CaseInsensitiveDict and _checking.untouched():
        for name, value in headers._store.values():
            if not (type(name) is type(value) is str and _is_plain_field(f"{name}\n{value}")):
                break
        else:
            self.headers = _holding(headers._store.copy())
            return
    stock.prepare_headers(self, headers)


def _fill(self: Any, data: Any = None, **kwargs: Any) -> None:
    if (
        type(self) is CaseInsensitiveDict
        and type(data) is HTTPHeaderDict
        and not kwargs
        and _fields.untouched()
    ):
        self._store = store = OrderedDict()
        for key, (name, *values) in data._container.items():
            store[key] = (name, ", ".join(values))
    elif type(self) is CaseInsensitiveDict and data is None and not kwargs:
        self._store = OrderedDict()
    else:
        stock.__init__(self, data, **kwargs)


def _holding(store: Any) -> CaseInsensitiveDict[Any]:
    headers = CaseInsensitiveDict.__new__(CaseInsensitiveDict)
    headers._store = store
    return headers


def _login_in(url: Any) -> Any:
    return ("", "") if splits_cleanly(url) and "@" not in url else stock.get_auth_from_url(url)


def _target(self: Any, request: Any, proxies: Any) -> Any:
    url = type(request) is PreparedRequest and type(request.url) is str and is_normal(request.url)
    if url and _targeting.untouched() and not vars(adapters)["select_proxy"](request.url, proxies):
        return url["target"]
    return stock.request_url(self, request, proxies)


def _select_proxy(url: str, proxies: Any) -> Any:
    return stock.select_proxy(url, proxies) if proxies or not splits_cleanly(url) else None


SHORTCUTS = (
    Shortcut(sessions, "merge_setting", _merge),
    Shortcut(CaseInsensitiveDict, "__init__", _fill),
    Shortcut(PreparedRequest, "prepare_headers", _prepare_headers),
    Shortcut(PreparedRequest, "prepare_url", _prepare_url),
    Shortcut(models, "get_auth_from_url", _login_in),
    Shortcut(adapters.HTTPAdapter, "request_url", _target),
    Shortcut(adapters, "select_proxy", _select_proxy),
)
