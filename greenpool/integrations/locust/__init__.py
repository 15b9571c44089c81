"""A Locust user that makes its requests through greenpool.

Importing this imports Locust, which monkey-patches the process.
"""

from greenpool.integrations import needs

with needs("locust", extra="locust"):
    import locust  # noqa: F401

from greenpool.integrations.locust.response import LocustResponse
from greenpool.integrations.locust.session import WAIT_ROW, GreenpoolSession
from greenpool.integrations.locust.user import GreenpoolUser

__all__ = ["WAIT_ROW", "GreenpoolSession", "GreenpoolUser", "LocustResponse"]
