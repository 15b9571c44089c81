"""The greenlets that are waiting for DNS, so that a pool can tell that from a slow server."""

awaiting_dns: set[object] = set()
