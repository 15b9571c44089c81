"""What a round does for a pool's connections. It is told the time, and needs no gevent."""

import math

from greenpool.core.hooks import has_room
from greenpool.core.inventory import Inventory
from greenpool.core.options import Options
from greenpool.core.state import ConnectionState, Reason


def inspect[RawT](
    inventory: Inventory[RawT], state: ConnectionState[RawT], hub: object, now: float
) -> None:
    """Retire a connection that has died or expired, and offer any new room on one."""
    if now >= state.expires_at:
        inventory.retire(state, Reason.MAX_LIFETIME, now)
    if state.reason is not None or state in inventory.pinging or not state.can_serve(hub):
        return
    if state.borrowers:
        if has_room(state, state.borrowers):
            inventory.share(state)
        return
    try:
        inventory.assign(state, hub)
        state.finish_move()
        if state.connection.max_borrowers < 1:
            inventory.retire(state, Reason.DRAINING, now)
        elif not state.connection.is_open():
            inventory.retire(state, Reason.DEAD, now)
    except Exception as error:
        inventory.fail(state, Reason.IS_OPEN_FAILED, error, now)


def tend_idle[RawT](
    inventory: Inventory[RawT], options: Options, hub: object, now: float
) -> tuple[list[ConnectionState[RawT]], float]:
    """Retire what has been idle long enough. Return what to ping, and when more is due."""
    spare = len(inventory.idle) - options.min_idle
    to_ping, due = [], math.inf
    for state in list(inventory.idle):
        close_at = state.idle_since + options.idle_timeout if spare > 0 else math.inf
        ping_at = max(state.idle_since, state.pinged_at) + options.ping_interval
        spare -= 1
        if now >= close_at:
            inventory.retire(state, Reason.IDLE_TIMEOUT, now)
        elif now >= ping_at and state.hub is hub:
            to_ping.append(state)
        else:
            due = min(due, close_at, state.expires_at, ping_at if state.hub is hub else math.inf)
    return to_ping, due
