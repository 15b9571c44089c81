"""The built-in makers.

Each is imported on first use, so that a program which needs no TLS or HTTP loads neither.
"""

lazy from greenpool.makers.dbapi import DBAPIMaker, transaction
lazy from greenpool.makers.http1 import Urllib3Maker
lazy from greenpool.makers.http2 import Http2Maker
lazy from greenpool.makers.sockets import SocketMaker

__all__ = ["DBAPIMaker", "Http2Maker", "SocketMaker", "Urllib3Maker", "transaction"]
