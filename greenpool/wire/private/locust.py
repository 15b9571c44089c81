"""Locust's private names."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _users() -> Iterator[Entry]:
    from locust import FastHttpUser

    yield FastHttpUser, "rest rest_ _callstack_regex"
    # ``rest`` is borrowed, and runs on a user that has only these of its class's private names.
    for method in FastHttpUser.rest, FastHttpUser.rest_:
        for name in getattr(method, "__wrapped__", method).__code__.co_names:
            if name.startswith("_") and not name.endswith("__") and name != "_callstack_regex":
                yield f"FastHttpUser.{method.__name__} uses {name}"


#: For ``integrations/locust/user.py``.
USERS = PrivateNames("locust", _users)
