"""What the short cuts in requests share."""

import http.cookiejar
import os
import urllib.request
from functools import partial

import requests

from greenpool.integrations.urllib3.hooks import Watch

#: Watches the functions that a short cut does not call. It is not taken while one is replaced.
skipping = partial(Watch, http=http, os=os, requests=requests, urllib=urllib)


def splits_cleanly(url: object) -> bool:
    """Say whether ``urlparse`` would accept ``url``, so that skipping it hides no error."""
    return type(url) is str and url.isascii() and "[" not in url and "]" not in url
