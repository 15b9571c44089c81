"""Django's private names, which only ``integrations/django`` uses."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _backends() -> Iterator[Entry]:
    from django.db.backends.base import base  # type: ignore[import-untyped]

    wrapper = base.BaseDatabaseWrapper
    yield base, "NO_DB_ALIAS"
    yield wrapper, "_close close_if_unusable_or_obsolete init_connection_state"
    yield wrapper, "make_cursor make_debug_cursor run_and_clear_commit_hooks"
    yield wrapper, "allow_thread_sharing validate_thread_sharing"
    # These are set only on an instance, which cannot be made without settings.
    for name in ("in_atomic_block", "run_on_commit", "health_check_done", "autocommit"):
        if name not in wrapper.__init__.__code__.co_names:
            yield f"BaseDatabaseWrapper has no {name}"


BACKENDS = PrivateNames("Django", _backends)
