"""jh2's private names, which only ``wire/http2/machine.py`` uses."""

from collections.abc import Iterator

from greenpool.wire.private import Entry, PrivateNames


def _machine() -> Iterator[Entry]:
    from jh2.connection import H2Connection
    from jh2.stream import H2Stream

    connection = H2Connection()
    yield connection, "_frame_dispatch_table _closed_streams _open_streams _receive_frame"
    yield connection.incoming_buffer, "_headers_buffer max_frame_size"
    yield H2Stream, "_initialize_content_length closed_by"


MACHINE = PrivateNames("jh2", _machine)
