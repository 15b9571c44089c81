"""The greenpool pools behind a manager, an adapter or the patch."""

import math
from typing import Any

from greenpool.core.group import PoolGroup
from greenpool.core.options import PoolOptions, check_seconds
from greenpool.integrations.urllib3.support import is_supported


class DropInOptions(PoolOptions, total=False):
    """A pool's options, and one more."""

    read_timeout: float | None


#: Stock urllib3 has no cap, no limit on a wait and none on a connect, and programs rely on it.
_DEFAULTS: PoolOptions = {"max_size": math.inf, "borrow_timeout": math.inf, "connect_timeout": 30}


class Family(PoolGroup[Any]):
    """Pools with the same options: one for each of urllib3's, which alone keeps it alive."""

    #: The patch, while it is installed. It takes on every urllib3 pool that has no family.
    installed: Family | None = None
    #: It was a patch, and has been undone.
    undone = False

    def __init__(self, options: DropInOptions) -> None:
        given: Any = {**_DEFAULTS, **options}
        read_timeout = given.pop("read_timeout", None)
        self.read_timeout = (
            math.inf if read_timeout is None else check_seconds("read_timeout", read_timeout)
        )
        super().__init__(**given)
        self.supported = is_supported()
        if self.options.min_idle or "connect_grace" in given:
            raise ValueError(
                "min_idle and connect_grace need background connects, and under urllib3 each"
                " request makes its own: use greenpool.http.Client for those"
            )
