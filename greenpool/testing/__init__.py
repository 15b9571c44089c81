"""Tools for testing pools, makers and the programs that use them."""

from greenpool.testing.fault_proxy import FaultProxy
from greenpool.testing.mocks import MockConnection, MockMaker

__all__ = ["FaultProxy", "MockConnection", "MockMaker"]
