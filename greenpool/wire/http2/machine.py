"""jh2's state machine, adjusted for a client that keeps many streams open.

This module alone touches jh2's private names.
"""

from collections.abc import Iterator
from struct import Struct
from time import monotonic
from typing import Any

from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.events import ConnectionTerminated
from jh2.exceptions import ProtocolError
from jh2.hyperframe.frame import DataFrame, GoAwayFrame, HeadersFrame
from jh2.settings import SettingCodes, Settings

from greenpool.wire.private.jh2 import MACHINE
from greenpool.wire.waiting import TURN

#: What a server may send on one stream before it is read. This bounds a stalled reader's memory.
STREAM_WINDOW = 2 * 1024 * 1024
#: So large that stalled streams can never starve the others.
CONNECTION_WINDOW = 2**30

#: A frame's length and type as one number, its flags, and its stream.
_FRAME_HEAD = Struct("!IBI")
_MAX_FRAME = 64 * 1024
_END_STREAM, _END_HEADERS = 1, 4
_PLAIN_FLAGS = {DataFrame.type: _END_STREAM, HeadersFrame.type: _END_STREAM | _END_HEADERS}


class Machine(H2Connection):  # type: ignore[misc]
    """Frames, HPACK and stream states. The session checks fields, lengths and the stream limit."""

    #: Closed streams are remembered only to excuse frames that were already on their way.
    MAX_CLOSED_STREAMS = 8192

    def __init__(self, max_header_size: int) -> None:
        MACHINE.require()
        super().__init__(
            H2Configuration(
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
            )
        )
        # Until it says otherwise a peer has the protocol's defaults, and jh2 assumes larger ones.
        self.remote_settings = Settings(
            False, {SettingCodes.INITIAL_WINDOW_SIZE: 65535, SettingCodes.HEADER_TABLE_SIZE: 4096}
        )
        ours = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME,
            SettingCodes.MAX_HEADER_LIST_SIZE: min(max_header_size, 2**30),
        }
        self.local_settings = Settings(True, ours)
        # Passing the decoder's limit ends the connection; passing the session's fails one stream.
        self.decoder.max_header_list_size = min(max_header_size * 4, 2**31 - 1)
        self._frame_dispatch_table[GoAwayFrame] = _note_goaway
        self.max_inbound_frame_size = self.incoming_buffer.max_frame_size = _MAX_FRAME
        self._output: list[bytes | memoryview] = []
        #: Frames that have been put off, or the start of one whose end has not arrived.
        self._unread = b""
        #: ``receive`` ran out of time, and may have whole frames left.
        self.behind = False
        #: How many frames ``receive`` took. A long one that is not DATA counts as several.
        self.frames_taken = 0
        self.initiate_connection()
        self.top_up()

    @property
    def open_outbound_streams(self) -> int:
        """jh2 would count by visiting every stream, for each new one."""
        return 0

    def open_stream(self, headers: list[Any], *, end: bool) -> int:
        stream_id: int = self.get_next_available_stream_id()
        if stream_id % 256 == 255:
            self._open_streams(1)  # counting is also how it forgets closed streams
        self.send_headers(stream_id, headers, end)
        # One wrong Content-Length must fail its own stream, not the connection.
        stream = self.streams[stream_id]
        stream._initialize_content_length = _ignore
        return stream_id

    def abandon(self, stream_id: int, code: int) -> None:
        """Reset a stream and forget it. While jh2 knows it, a late 1xx ends the connection."""
        stream = self.streams.get(stream_id)
        if stream is not None and not stream.closed:
            self.reset_stream(stream_id, code)
            self._closed_streams[stream_id] = self.streams.pop(stream_id).closed_by

    def send_body(self, stream_id: int, body: memoryview, *, end: bool) -> None:
        """Frame ``body``, which fits the windows. jh2 keeps the state, but would copy the data."""
        output, step = self._output, self.max_outbound_frame_size
        output.append(self.data_to_send())
        self.outbound_flow_control_window -= len(body)
        self.streams[stream_id].outbound_flow_control_window -= len(body)
        last = max(len(body) - 1, 0) // step * step
        head = _FRAME_HEAD.pack(step << 8, 0, stream_id)
        for start in range(0, last, step):
            output += head, body[start : start + step]
        if body or end:
            flags = _END_STREAM if end else 0
            output += _FRAME_HEAD.pack((len(body) - last) << 8, flags, stream_id), body[last:]
        if end:
            self.end_stream(stream_id)
            self.clear_outbound_data_buffer()  # the last frame above says so already

    def take_output(self) -> bytes:
        data: bytes = self.data_to_send()
        if self._output:
            data = b"".join([*self._output, data])
            self._output.clear()
        return data

    def receive(self, data: bytes) -> Iterator[Any]:
        """Give the events in ``data``. Those before a faulty frame are given before it raises.

        It stops when its turn is up. A run of plain DATA frames on one stream reaches jh2 as one.
        """
        view = memoryview(self._unread + data)
        run: list[memoryview] = []
        at = run_id = self.frames_taken = 0
        self.behind = False
        turn_ends = monotonic() + TURN
        while len(view) - at >= 9 and not self.behind:
            length_and_type, flags, stream_id = _FRAME_HEAD.unpack_from(view, at)
            end = at + 9 + (length_and_type >> 8)
            if end - at - 9 > _MAX_FRAME:
                raise ProtocolError(f"a frame of {end - at - 9} bytes")
            if end > len(view):
                break
            kind, payload = length_and_type & 0xFF, view[at + 9 : end]
            plain = not (flags & ~_PLAIN_FLAGS.get(kind, 0) or self.incoming_buffer._headers_buffer)
            if run and not (plain and kind == DataFrame.type and stream_id == run_id):
                yield from self._receive_plain(DataFrame, run_id, run, 0)
            if plain and kind == DataFrame.type:
                run_id = stream_id
                run.append(payload)
                if flags:
                    yield from self._receive_plain(DataFrame, stream_id, run, flags)
            elif plain and kind == HeadersFrame.type and flags & _END_HEADERS:
                yield from self._receive_plain(HeadersFrame, stream_id, [payload], flags)
            else:
                yield from self.receive_data(view[at:end])
            self.frames_taken += 1 + ((end - at) >> 8 if kind else 0)
            self.behind = monotonic() > turn_ends
            at = end
        self._unread = bytes(view[at:])
        if run:
            yield from self._receive_plain(DataFrame, run_id, run, 0)

    def _receive_plain(self, kind: Any, stream_id: int, parts: list[memoryview], flags: int) -> Any:
        """A frame with no padding and no priority needs no parsing."""
        frame = kind(stream_id & 0x7FFFFFFF, b"".join(parts))
        parts.clear()
        if flags & _END_STREAM:
            frame.flags.add("END_STREAM")
        return self._receive_frame(frame)

    def top_up(self) -> None:
        """Keep the connection's window open, whether or not anybody is reading."""
        if self.inbound_flow_control_window < CONNECTION_WINDOW // 2:
            self.increment_flow_control_window(CONNECTION_WINDOW - self.inbound_flow_control_window)


def _note_goaway(frame: Any) -> tuple[list[Any], list[Any]]:
    """jh2 would stop at once, though the streams that the server accepted are still to finish."""
    event = ConnectionTerminated()
    event.last_stream_id = frame.last_stream_id
    event.error_code = frame.error_code
    return [], [event]


def _ignore(headers: object) -> None:
    pass
