"""An HTTP client on the pool, with requests' names."""

from greenpool.http.bodies import Upload
from greenpool.http.client import Client, RequestOptions
from greenpool.http.cookies import Cookies
from greenpool.http.errors import (
    ClientClosed,
    ClientFull,
    ConnectFailed,
    InvalidRequest,
    LimitExceeded,
    RequestError,
    RequestTimeout,
    TooManyRedirects,
    TransferError,
)
from greenpool.http.events import Event
from greenpool.http.headers import Headers, ResponseHeaders
from greenpool.http.middleware import Middleware, Send, intercept
from greenpool.http.request import Request
from greenpool.http.response import HTTPError, Response, Timings

__all__ = [
    "Client",
    "ClientClosed",
    "ClientFull",
    "ConnectFailed",
    "Cookies",
    "Event",
    "HTTPError",
    "Headers",
    "InvalidRequest",
    "LimitExceeded",
    "Middleware",
    "Request",
    "RequestError",
    "RequestOptions",
    "RequestTimeout",
    "Response",
    "ResponseHeaders",
    "Send",
    "Timings",
    "TooManyRedirects",
    "TransferError",
    "Upload",
    "intercept",
]
