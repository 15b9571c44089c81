"""requests' private names, and those of the standard library that lie under it."""

import os
from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _helpers() -> Iterator[Entry]:
    import requests

    if not (version := vars(requests)["__version__"]).startswith("2."):
        yield f"its version is {version}"
    yield os.environ, "_data"
    yield requests.api, "sessions"
    yield requests.PreparedRequest, "_encode_params"
    yield requests.cookies.RequestsCookieJar(), "_cookies _policy"
    layout = vars(requests.structures.CaseInsensitiveDict({"A": "b"}))
    if layout != {"_store": {"a": ("A", "b")}}:
        yield f"CaseInsensitiveDict keeps its fields as {layout}"


#: For ``integrations/urllib3/shortcuts``, and for sharing connections between bare calls.
HELPERS = PrivateNames("requests", _helpers)
