"""An HTTP client on the pool, with requests' names."""

from greenpool.http.client import Client, RequestOptions
from greenpool.http.cookies import Cookies
from greenpool.http.errors import (
    ClientClosed,
    ClientFull,
    ConnectFailed,
    HTTPError,
    InvalidRequest,
    LimitExceeded,
    RequestError,
    RequestTimeout,
    TooManyRedirects,
    TransferError,
)
from greenpool.http.response import Response, Timings

__all__ = [
    "Client",
    "ClientClosed",
    "ClientFull",
    "ConnectFailed",
    "Cookies",
    "HTTPError",
    "InvalidRequest",
    "LimitExceeded",
    "RequestError",
    "RequestOptions",
    "RequestTimeout",
    "Response",
    "Timings",
    "TooManyRedirects",
    "TransferError",
]
