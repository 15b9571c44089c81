"""Putting a short cut in front of a function."""

from __future__ import annotations

import http.cookiejar
import os
import urllib.request
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import requests
import urllib3

from greenpool.integrations.urllib3.hooks import Watch, is_original

_LIBRARIES = {library.__name__: library for library in (http, os, requests, urllib, urllib3)}


class Shortcut:
    """Stands in front of ``owner.name``. ``attempt`` takes that function, and then its arguments.

    ``skips`` names the functions that the short cut does not call. While a program has replaced
    any of them, the short cut is not taken.
    """

    def __init__(self, owner: object, name: str, attempt: Callable[..., Any], *skips: str) -> None:
        self.owner = owner
        self.name = name
        self._attempt = attempt
        self._untouched = Watch(*skips, **_LIBRARIES).untouched if skips else True.__bool__

    def wrap(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        """Return what should take the place of ``stock``: itself, unless it is the one we know."""
        attempt, untouched = self._attempt, self._untouched
        if not is_original(stock) or _parameters(stock) != _parameters(attempt)[1:]:
            return stock

        @wraps(stock)
        def short_cut(*args: Any, **kwargs: Any) -> Any:
            return attempt(stock, *args, **kwargs) if untouched() else stock(*args, **kwargs)

        return short_cut


def splits_cleanly(url: object) -> bool:
    """Say whether ``urlparse`` would accept ``url``, so that skipping it hides no error."""
    return type(url) is str and url.isascii() and "[" not in url and "]" not in url


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(signature(function).parameters)
