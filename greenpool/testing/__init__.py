"""Tools for testing pools, makers and the programs that use them.

Those for HTTP are imported on first use, so that a test which needs no TLS or HTTP loads neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from greenpool.testing.fault_proxy import FaultProxy
from greenpool.testing.mocks import MockConnection, MockMaker
from greenpool.testing.report import Finding, Report, Sample
from greenpool.testing.soak import Soak

if TYPE_CHECKING:
    from greenpool.testing.http_mock import HTTPMock, UnexpectedRequest
    from greenpool.testing.wsgi import WSGITransport
else:
    _MODULES = {"HTTPMock": "http_mock", "UnexpectedRequest": "http_mock", "WSGITransport": "wsgi"}

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = [
    "FaultProxy",
    "Finding",
    "HTTPMock",
    "MockConnection",
    "MockMaker",
    "Report",
    "Sample",
    "Soak",
    "UnexpectedRequest",
    "WSGITransport",
]
