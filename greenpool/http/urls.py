"""A call's URL and query, as programs write them."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_plus

from greenpool.http.bodies import encode_form
from greenpool.wire.origins import encode_target

has_scheme = re.compile(r" *[A-Za-z][-+.\w]*://").match


def url_text(url: object) -> str:
    if isinstance(url, bytes):
        return url.decode()
    if isinstance(url, str):
        return str.__str__(url)  # an enum member's text, not its name
    if not has_scheme(text := str(url)):  # other libraries' URL objects pass
        raise TypeError(f"the URL must be text, not {type(url).__name__}")
    return text


def with_query(target: str, params: Any) -> str:
    """Add a mapping, pairs or text to a target's query."""
    if isinstance(params, (str, bytes)):
        text = params.decode() if isinstance(params, bytes) else params
        query = encode_target(f"/?{text.removeprefix('?').replace('#', '%23')}")[2:]
    else:
        query = encode_form(params)
    if not query or target.endswith("?"):
        return target + query
    return f"{target}{'&' if '?' in target else '?'}{query}"


def with_defaults(target: str, defaults: Mapping[str, Any], params: Any) -> str:
    """Add the client's parameters, except those that the call names, even with ``None``."""
    _, _, query = target.partition("?")
    named = [pair.partition("=")[0] for pair in query.split("&")]
    if "%" in query or "+" in query:
        named = [unquote_plus(name) for name in named]
    if params and isinstance(params, Mapping):
        named += params
    return with_query(target, {n: value for n, value in defaults.items() if n not in named})
