"""Small tools for the Redis tests."""

import gevent

from tests.support import eventually


def outcome(function, *args, **keywords):
    """Return what ``function`` returns or raises, so that no greenlet dies of an error."""
    try:
        return function(*args, **keywords)
    except Exception as error:
        return error


def start(function, *args, **keywords):
    return gevent.spawn(outcome, function, *args, **keywords)


def echo_at_once(client, count):
    """Make ``count`` calls at once, and check that each gets its own reply."""
    jobs = [start(client.echo, f"word{number}") for number in range(count)]
    assert [job.get() for job in jobs] == [b"word%d" % number for number in range(count)]


def stats(client):
    return client.connection_pool.stats()


def await_blocked(admin, count):
    eventually(lambda: admin.info("clients")["blocked_clients"] == count)


def calls(admin, command):
    """How many times the server has run ``command``."""
    return admin.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)
