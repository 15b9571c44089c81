"""Proxy and certificate settings from environment variables."""

from __future__ import annotations

import os
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import (  # type: ignore[attr-defined]
    getproxies_environment,
    proxy_bypass_environment,
)

from greenpool.makers.http_base import Proxy


def ca_bundle() -> str | None:
    """OpenSSL reads ``SSL_CERT_FILE`` and ``SSL_CERT_DIR`` itself."""
    return os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")


def proxies() -> Proxy:
    """Return a function that picks each origin's proxy by the variables as they are now."""
    settings = getproxies_environment()

    def proxy_for(origin: str) -> str | None:
        parts = urlsplit(origin)
        host = parts.hostname or ""
        if proxy_bypass_environment(parts.netloc, settings) or any(
            _covers(entry, host) for entry in settings.get("no", "").split(",")
        ):
            return None
        return settings.get(parts.scheme) or settings.get("all")

    return proxy_for if settings else None


def _covers(network: str, host: str) -> bool:
    """``NO_PROXY`` often lists networks, which the standard library does not understand."""
    try:
        return ip_address(host) in ip_network(network.strip(), strict=False)
    except ValueError:
        return False
