"""Tools for testing pools, makers and the programs that use them.

Those for HTTP are imported on first use, so that a test which needs no TLS or HTTP loads neither.
"""

from greenpool.testing.fault_proxy import FaultProxy
from greenpool.testing.mocks import MockConnection, MockMaker
from greenpool.testing.report import Finding, Report, Sample
from greenpool.testing.soak import Soak
lazy from greenpool.testing.http_mock import HTTPMock, UnexpectedRequest
lazy from greenpool.testing.wsgi import WSGITransport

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
