"""One HTTP/2 connection and all its streams. Only ``__init__`` and ``ping`` yield."""

from collections.abc import Callable
from typing import Any

from gevent.event import Event
from jh2 import events
from jh2.errors import ErrorCodes

from greenpool.hubs import FOREVER
from greenpool.threads import thread_of
from greenpool.wire.channel import Channel
from greenpool.wire.errors import BadReply, NoReply, TooLarge, Unprocessed
from greenpool.wire.http2.fields import Pair
from greenpool.wire.http2.flood import Allowance
from greenpool.wire.http2.machine import STREAM_WINDOW, Machine
from greenpool.wire.http2.probe import Probe
from greenpool.wire.http2.stream import Stream
from greenpool.wire.http2.uploads import Uploads
from greenpool.wire.pump import Pump

#: The most streams on one connection, whatever the server allows.
MAX_STREAMS = 1000
#: Request bodies are framed only while less than this is waiting for the socket.
_SEND_BUFFER = 256 * 1024
#: The frames that a server may send in answer to a stream, and that may be on their way when one
#: is reset.
_FRAMES_PER_STREAM = 16
_FRAMES_IN_FLIGHT = STREAM_WINDOW // 16
_SETTINGS_FRAME = b"\x04"


class Session:
    """``on_change`` is called when ``capacity`` changes, and ``on_http1_required`` when the server
    asks for HTTP/1.1 instead."""

    def __init__(
        self, channel: Channel, max_header_size: int, on_http1_required: Callable[[], None]
    ) -> None:
        self.channel = channel
        self.hub = channel.sock.hub
        self.max_header_size = max_header_size
        self.on_change: Callable[[], None] = lambda: None
        #: How many streams it will take at once: 0 when draining, silent or ended.
        self.capacity = 0
        self.ended = False
        self._on_http1_required = on_http1_required
        self._machine = Machine(max_header_size)
        self._allowance = Allowance()
        #: Streams that count against the server's limit.
        self._streams: dict[int, Stream] = {}
        self._uploads = Uploads(self._machine)
        #: Streams that were lent before the limit fell, and await room to open.
        self._queued: dict[Stream, None] = {}
        self._limit: int | None = None
        self._draining = self._closing = self._has_served = False
        #: The server's reason for going away, unless that was routine.
        self._complaint = ""
        self._answer = Event()
        self._pump = Pump(channel, self._consume, self._produce, self._fail)
        self._probe = Probe(self.hub.loop, self._send_ping, self._pump.read, self._follow_probe)
        self._failure: Exception | None = None
        self._greeting = b""
        self._await_settings()
        if thread := thread_of(self.hub):
            thread.users.add(self)

    # What a stream asks of it.

    def try_open(self, stream: Stream, headers: list[Pair]) -> bool:
        """Send a request's headers. False: there is no room, and the stream will be woken."""
        if self._draining or not self._limit:
            self._queued.pop(stream, None)
            raise self._unprocessed("the connection takes no more streams")
        if len(self._streams) >= self._limit:
            self._queued[stream] = None
            return False
        self._queued.pop(stream, None)
        machine = self._machine
        stream.id = machine.open_stream(headers, end=not stream.sending)
        self._streams[stream.id] = stream
        self._allowance.earned += _FRAMES_PER_STREAM
        if stream.id + 2 > machine.HIGHEST_ALLOWED_STREAM_ID:
            self._make_way()
        self._probe.start_if_quiet(busy=len(self._streams) > 1)
        self._pump.send_soon()
        return True

    def upload(self, stream: Stream) -> None:
        """Send the stream's outbox as the windows allow, and wake it when that is done."""
        self._uploads.waiting[stream] = None
        self._pump.send_soon()

    def acknowledge(self, stream: Stream) -> None:
        """Let the server send more, now that what it sent has been taken."""
        if (
            stream.unacknowledged > STREAM_WINDOW // 2
            and stream.id in self._streams
            and not stream.ended
        ):
            self._machine.increment_flow_control_window(stream.unacknowledged, stream.id)
            stream.unacknowledged = 0
            self._pump.send_soon()

    def cancel(self, stream: Stream, error: Exception, code: int = ErrorCodes.CANCEL) -> None:
        """Reset a stream, unless it is over. The others go on."""
        if stream.id in self._streams:
            self._machine.abandon(stream.id, code)
            self._allowance.earned += _FRAMES_IN_FLIGHT
            if stream.waiting_since > self._probe.heard_at:
                self._probe.start()
            self._pump.send_soon()
        self._finish(stream, error)

    # What the pool asks of it.

    def is_open(self) -> bool:
        if not self._streams:
            self._pump.read()  # the hub may not have run since it was last used
        return not self.ended

    def ping(self) -> bool:
        """Say whether the server answers a PING. Yields, with no time limit."""
        if not self.ended:
            self._answer.clear()
            self._probe.start()
            self._answer.wait()
        return not self.ended

    def close(self) -> None:
        """Close it, once any stream that was abandoned but is still in use has ended."""
        self._closing = True
        self._drain()
        if not (self._streams or self.ended):
            self._machine.close_connection()
            self._pump.send()
            self._fail(ConnectionError("the connection was closed"))

    def close_without_hub(self) -> None:
        """Close it without its hub, which will never run again. Safe from any thread."""
        self.ended = self._draining = True
        self._pump.stop()
        self._probe.stop()
        while self._streams:
            self._streams.popitem()[1].error = BadReply("the connection's thread has ended")

    def leave_hub(self, hub: Any, *, for_good: bool) -> None:
        """A hub that was destroyed before its thread ended never got to a close that was posted."""
        if for_good and not self.ended:
            self.close_without_hub()

    # Receiving.

    def _await_settings(self) -> None:
        """Wait until the server allows a stream. One that is short of room may begin with none."""
        keep_running = self.hub.loop.timer(FOREVER)
        try:
            keep_running.start(self._answer.set)
            self._pump.send()
            while not (self._limit or self._draining):
                self._answer.clear()
                self._answer.wait()
            if self._limit is None:
                raise ConnectionError(f"no HTTP/2 greeting came: {self._failure}")
            if self._draining and self._complaint:
                raise ConnectionError(f"the server turned the connection down{self._complaint}")
        except BaseException:
            self._fail(ConnectionError("the connect was interrupted"))
            raise
        finally:
            keep_running.close()

    def _consume(self, data: bytes) -> bool:
        """Act on what has arrived. True: some of it is left for the next turn of the loop."""
        if len(self._greeting) < 4:
            self._greeting += data[:40]
            if self._greeting[3:4] not in (_SETTINGS_FRAME, b""):
                self._fail(BadReply(f"the server does not speak HTTP/2: {self._greeting!r}"))
                return False
        try:
            for event in self._machine.receive(data):
                self._handle(event)
            if not self.ended:
                self._machine.top_up()
        except Exception as error:  # jh2 lets out more than its own errors
            self._pump.send()
            self._fail(BadReply(f"the server broke the protocol: {error!r}"))
        if not (self.ended or self._allowance.spend(self._machine.frames_taken)):
            self._machine.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
            self._pump.send()
            self._fail(BadReply("the server sent a flood of frames that served no request"))
        self._probe.hear()
        self._pump.send_soon()
        return self._machine.behind

    def _handle(self, event: Any) -> None:
        kind = type(event)
        if kind is events.RemoteSettingsChanged:
            self._limit = min(self._machine.remote_settings.max_concurrent_streams, MAX_STREAMS)
            self._answer.set()
            self._review_capacity()
        elif kind is events.ConnectionTerminated:
            # A first GOAWAY may accept every possible stream, and a second then none.
            opened = self._machine.highest_outbound_stream_id
            self._has_served = opened > 0 and event.last_stream_id > 0
            if event.error_code:
                self._complaint = f" (GOAWAY with {_name_of(event.error_code)})"
            if event.error_code == ErrorCodes.HTTP_1_1_REQUIRED:
                self._fall_back()
            self._drain()
            for late in [f for f in self._streams.values() if f.id > event.last_stream_id]:
                self._finish(late, self._unprocessed("the server is closing the connection"))
        elif (stream := self._streams.get(getattr(event, "stream_id", 0))) is not None:
            try:
                self._advance(stream, kind, event)
            except (BadReply, TooLarge) as error:
                self.cancel(stream, error.with_traceback(None), ErrorCodes.PROTOCOL_ERROR)

    def _advance(self, stream: Stream, kind: type, event: Any) -> None:
        if kind is events.DataReceived:
            stream.take_data(event.data, event.flow_controlled_length)
            self._allowance.earned += len(event.data)
        elif kind is events.ResponseReceived or kind is events.InformationalResponseReceived:
            stream.take_head(event.headers)
            self._allowance.earned += 1 + len(stream.head)
            if stream.status == 421:  # this server is the wrong one to ask
                self._make_way()
        elif kind is events.StreamEnded:
            stream.take_end()
            if not stream.sending:
                self._finish(stream, None)
        elif kind is events.TrailersReceived:
            stream.take_trailers(event.headers)
        elif kind is events.StreamReset:
            self._finish(stream, self._error_for_reset(stream, event.error_code))
        else:
            return
        stream.wake()

    def _error_for_reset(self, stream: Stream, code: int) -> Exception:
        reason = f"the server reset the stream ({_name_of(code)})"
        if code == ErrorCodes.HTTP_1_1_REQUIRED and not stream.status:
            self._fall_back()
            return self._unprocessed(reason)
        refused = code == ErrorCodes.REFUSED_STREAM and not stream.status
        return Unprocessed(reason) if refused else BadReply(reason)

    # Sending.

    def _produce(self) -> bytes:
        if self._uploads.waiting:
            for stream in self._uploads.frame(_SEND_BUFFER - self._pump.backlog):
                if stream.ended and stream.last_piece:
                    self._finish(stream, None)
                stream.wake()
        data = self._machine.take_output()
        self._allowance.earned += len(data) // 64  # the server opens its windows as it reads
        return data

    def _send_ping(self) -> None:
        self._machine.ping(b"liveness")
        self._pump.send_soon()

    # Endings.

    def _finish(self, stream: Stream, error: Exception | None) -> None:
        """Forget a stream. A reply that had ended stands, whatever came after it."""
        if not stream.ended:
            stream.error = stream.error or error
        stream.sending = False
        stream.outbox = None
        stream.wake()
        self._streams.pop(stream.id, None)
        self._uploads.waiting.pop(stream, None)
        if self._queued:
            self._queued.pop(stream, None)
            self._wake_queued()
        if self._closing and not self._streams:
            self.hub.loop.run_callback(self.close)

    def _fail(self, cause: Exception) -> None:
        if self.ended:
            return
        self.ended = True
        self._failure = cause
        self._pump.stop()
        self._drain()
        self._probe.hear()
        reason = f"the connection ended before the reply did: {cause}{self._complaint}"
        for stream in list(self._streams.values()):
            kind = BadReply if stream.status or isinstance(cause, BadReply) else NoReply
            self._finish(stream, kind(reason))
        self.on_change()

    def _fall_back(self) -> None:
        self._on_http1_required()
        self._make_way()

    def _make_way(self) -> None:
        """Take no more streams, for a routine reason."""
        self._has_served = True
        self._drain()

    def _drain(self) -> None:
        self._draining = True
        self._answer.set()
        self._review_capacity()

    def _unprocessed(self, reason: str) -> Unprocessed:
        error = Unprocessed(reason + self._complaint)
        error.routine = self._has_served
        return error

    def _review_capacity(self) -> None:
        capacity = 0 if self._draining or self._probe.silent else self._limit or 0
        self._wake_queued()
        if capacity != self.capacity:
            self.capacity = capacity
            self.on_change()

    def _wake_queued(self) -> None:
        for stream in self._queued:
            stream.wake()

    def _follow_probe(self) -> None:
        if not self._probe.silent:
            self._answer.set()
        self._review_capacity()


def _name_of(code: int) -> str:
    return next((known.name for known in ErrorCodes if known == code), f"error {code}")
