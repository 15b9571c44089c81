"""Whether the installed libraries are ones that the drop-in can reach into."""

from greenpool.wire.private import PrivateNames, gevent, urllib3

_ALWAYS_NEEDED = (urllib3.POOLS, urllib3.CONNECTIONS, urllib3.RESPONSES, gevent.SOCKETS, gevent.TLS)


def is_supported(*others: PrivateNames) -> bool:
    """Say whether every private name is there. If not, warn once that stock code will run."""
    return all(
        names.match_or_warn("Until then, its requests run on stock code.")
        for names in others or _ALWAYS_NEEDED
    )
