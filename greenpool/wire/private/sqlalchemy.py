"""SQLAlchemy's private names, which only ``integrations/sqlalchemy.py`` uses."""

import inspect
from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _pools() -> Iterator[Entry]:
    from sqlalchemy import create_engine
    from sqlalchemy.pool import base

    pool = base.Pool(lambda: None)  # type: ignore[arg-type]
    yield pool, "_do_get _do_return_conn _should_wrap_creator _close_connection _invalidate"
    yield pool, "_creator _dialect _recycle _pre_ping _reset_on_return _orig_logging_name"
    yield base, "reset_none"
    record = base._ConnectionRecord(pool, connect=False)
    yield record, "fairy_ref get_connection _is_hard_or_soft_invalidated __dict__"
    yield base._ConnectionFairy, "_connection_record"
    if "cparams" not in inspect.unwrap(create_engine).__code__.co_cellvars:
        yield "create_engine has no cparams"


POOLS = PrivateNames("SQLAlchemy", _pools)
