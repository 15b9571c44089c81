"""Tools for testing pools, makers and the programs that use them."""

from greenpool.testing.fault_proxy import FaultProxy
from greenpool.testing.mocks import MockConnection, MockMaker
from greenpool.testing.report import Finding, Report, Sample
from greenpool.testing.soak import Soak

__all__ = ["FaultProxy", "Finding", "MockConnection", "MockMaker", "Report", "Sample", "Soak"]
