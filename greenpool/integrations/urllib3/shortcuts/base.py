"""Putting a short cut in the place of a function."""

from __future__ import annotations

import http.cookiejar
import os
import urllib.request
from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import signature
from types import SimpleNamespace
from typing import Any, NamedTuple

import requests
import urllib3

from greenpool.integrations.urllib3.hooks import Watch, is_original

#: The functions that short cuts have replaced, by name.
stock: Any = SimpleNamespace()

#: Watches the functions that a short cut does not call. It is not taken while one is replaced.
skipping = partial(Watch, http=http, os=os, requests=requests, urllib=urllib, urllib3=urllib3)


class Shortcut(NamedTuple):
    """``function`` takes the place of ``owner.name``, and leaves to it whatever is unusual."""

    owner: object
    name: str
    function: Callable[..., Any]

    def wrap(self, found: Callable[..., Any]) -> Callable[..., Any]:
        """Return what should take the place of ``found``: itself, unless it is the one we know."""
        if not is_original(found) or _parameters(found) != _parameters(self.function):
            return found
        setattr(stock, self.name, found)
        return update_wrapper(self.function, found)


def splits_cleanly(url: object) -> bool:
    """Say whether ``urlparse`` would accept ``url``, so that skipping it hides no error."""
    return type(url) is str and url.isascii() and "[" not in url and "]" not in url


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(signature(function).parameters)
