"""Sharing one connection's send windows between the request bodies that are waiting."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from greenpool.wire.http2.flow import Flow
from greenpool.wire.http2.machine import Machine

#: The most that one body sends before the next has its turn. With its frames' heads it fits
#: in sixteen TLS records: a few bytes more would cost another, and a system call.
_TURN = 16 * (16 * 1024 - 9)


class Uploads:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        #: Flows that have bytes in their outbox, in the order of their turns.
        self.waiting: OrderedDict[Flow, None] = OrderedDict()

    def frame(self, room: int) -> Iterator[Flow]:
        """Frame about ``room`` bytes, as the windows allow. Give each flow whose outbox empties."""
        machine, waiting = self._machine, self.waiting
        stalled = 0
        while stalled < len(waiting) and room > 0:
            flow = next(iter(waiting))
            outbox = flow.outbox
            assert outbox is not None
            # A window falls below zero if the server shrinks it after it was used.
            size = max(min(machine.local_flow_control_window(flow.id), len(outbox), _TURN), 0)
            whole = size == len(outbox)
            machine.send_body(flow.id, outbox[:size], end=whole and flow.last_piece)
            room -= size
            stalled = 0 if size or whole else stalled + 1
            if whole:
                del waiting[flow]
                flow.outbox = None
                flow.sending = not flow.last_piece
                yield flow
            else:
                waiting.move_to_end(flow)
                if size:
                    flow.outbox = outbox[size:]
