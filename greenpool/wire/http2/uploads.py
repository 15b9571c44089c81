"""Sharing one connection's send windows between the request bodies that are waiting."""

from collections import OrderedDict
from collections.abc import Iterator

from greenpool.wire.http2.machine import Machine
from greenpool.wire.http2.stream import Stream

#: The most that one body sends before the next has its turn. With its frames' heads it fits
#: in sixteen TLS records: a few bytes more would cost another, and a system call.
_TURN = 16 * (16 * 1024 - 9)


class Uploads:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        #: Streams that have bytes in their outbox, in the order of their turns.
        self.waiting: OrderedDict[Stream, None] = OrderedDict()

    def frame(self, room: int) -> Iterator[Stream]:
        """Frame about ``room`` bytes, as the windows allow. Give each stream that is done."""
        machine, waiting = self._machine, self.waiting
        stalled = 0
        while stalled < len(waiting) and room > 0:
            stream = next(iter(waiting))
            outbox = stream.outbox
            assert outbox is not None
            # A window falls below zero if the server shrinks it after it was used.
            size = max(min(machine.local_flow_control_window(stream.id), len(outbox), _TURN), 0)
            whole = size == len(outbox)
            machine.send_body(stream.id, outbox[:size], end=whole and stream.last_piece)
            room -= size
            stalled = 0 if size or whole else stalled + 1
            if whole:
                del waiting[stream]
                stream.outbox = None
                stream.sending = not stream.last_piece
                yield stream
            else:
                waiting.move_to_end(stream)
                if size:
                    stream.outbox = outbox[size:]
