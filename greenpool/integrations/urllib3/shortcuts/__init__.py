"""Work that requests repeats on every call, and that the patch skips when it can change nothing.

Each short cut stands in front of one of requests' functions. It gives the same result for ordinary
input, and leaves any other to that function. Importing this package imports requests.
"""

from greenpool.integrations.urllib3.shortcuts import cookies, environment, preparing

SHORTCUTS = (*cookies.SHORTCUTS, *environment.SHORTCUTS, *preparing.SHORTCUTS)
