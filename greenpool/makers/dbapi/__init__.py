"""Database connections, from any PEP 249 driver.

What is particular to a driver stands in the module that is named after it.
"""

from greenpool.makers.dbapi.connection import DBAPIConnection
from greenpool.makers.dbapi.maker import DBAPIMaker, transaction
from greenpool.makers.dbapi.server import set_read_timeout

__all__ = ["DBAPIConnection", "DBAPIMaker", "set_read_timeout", "transaction"]
