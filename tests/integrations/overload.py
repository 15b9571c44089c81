"""Callers that come faster than a database can serve them, each under a ``gevent.Timeout``."""

from time import monotonic

import gevent

#: Seconds for which each call holds its connection.
SERVICE = 0.05


def share_of_capacity_served(call, size, errors, *, load=2, deadline=0.4, seconds=2):
    """Offer ``load`` times what ``size`` connections can do, and count once the queue is long."""

    def caller():
        try:
            with gevent.Timeout(deadline, False):
                call()
                finished.append(monotonic())
        except errors:  # it was passed over
            pass

    finished, callers, rate = [], [], load * size / SERVICE
    started = monotonic()
    counted_from = started + 3 * deadline
    while (now := monotonic()) < counted_from + seconds:
        while len(callers) < (now - started) * rate:
            callers.append(gevent.spawn(caller))
        gevent.sleep(0.005)
    gevent.joinall(callers, raise_error=True)
    served = sum(counted_from < moment <= counted_from + seconds for moment in finished)
    return served / (seconds * size / SERVICE)
