"""The built-in makers.

Each is imported on first use, so that a program which needs no TLS or HTTP loads neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenpool.makers.dbapi import DBAPIMaker, transaction
    from greenpool.makers.http1 import Urllib3Maker
    from greenpool.makers.http2 import Http2Maker
    from greenpool.makers.sockets import SocketMaker
else:
    _MODULES = {
        "DBAPIMaker": "dbapi",
        "Http2Maker": "http2",
        "SocketMaker": "sockets",
        "Urllib3Maker": "http1",
        "transaction": "dbapi",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["DBAPIMaker", "Http2Maker", "SocketMaker", "Urllib3Maker", "transaction"]
