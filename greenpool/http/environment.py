"""Proxy and certificate settings from environment variables."""

import os
from ipaddress import ip_address, ip_network
from urllib.request import (  # type: ignore[attr-defined]
    getproxies_environment,
    proxy_bypass_environment,
)

from greenpool.makers.http_base import Proxy
from greenpool.wire.origins import origin_of


def ca_bundle() -> str | None:
    """OpenSSL reads ``SSL_CERT_FILE`` and ``SSL_CERT_DIR`` itself."""
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if path := os.environ.get(name):
            if not os.path.exists(os.path.expanduser(path)):
                raise FileNotFoundError(f"{name}: no such file or folder: {path!r}")
            return path
    return None


def proxies(direct: str | None) -> Proxy:
    """Return a function that picks each origin's proxy by the variables as they are now.

    ``direct`` is an origin that gets none, because the program has said where it is.
    """
    settings = getproxies_environment()
    # People part the entries with spaces too, and write ``*.a.test`` for ``.a.test``.
    entries = settings.get("no", "").replace(",", " ").split()
    names = ",".join(entry[1:] if entry.startswith("*.") else entry for entry in entries)
    bypassed = {"no": "*" if "*" in entries else names}

    def proxy_for(origin: str) -> str | None:
        if origin == direct:
            return None
        parts = origin_of(origin)
        if proxy_bypass_environment(f"{parts.host}:{parts.port}", bypassed) or any(
            _covers(entry, parts.host.strip("[]")) for entry in entries
        ):
            return None
        return settings.get(parts.scheme) or settings.get("all")

    return proxy_for if settings else None


def _covers(network: str, host: str) -> bool:
    """``NO_PROXY`` often lists networks, which the standard library does not understand."""
    try:
        return ip_address(host) in ip_network(network.strip("[]"), strict=False)
    except ValueError:
        return False
