"""urllib3's managers and pools, on greenpool.

urllib3's own code still drives each request: retries, redirects, connecting and errors. What
changes is who holds the connections between requests, and how a plain exchange is parsed.
"""

from greenpool.integrations.urllib3.family import DropInOptions, Family
from greenpool.integrations.urllib3.managers import PoolManager, ProxyManager
from greenpool.integrations.urllib3.patch import Patch, patch_urllib3

__all__ = ["DropInOptions", "Family", "Patch", "PoolManager", "ProxyManager", "patch_urllib3"]
