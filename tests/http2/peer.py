"""The server's end of HTTP/2 connections, worked frame by frame from a test."""

from dataclasses import dataclass, field

from gevent.event import Event
from gevent.lock import Semaphore
from gevent.queue import Queue
from jh2.hpack import Decoder, Encoder
from jh2.hyperframe import frame as frames

from tests.support import ScriptedServer

MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 3, 4
NO_ERROR, INTERNAL_ERROR, REFUSED_STREAM, CANCEL = 0, 2, 7, 8
PATIENCE = 20


@dataclass
class Stream:
    peer: Peer
    id: int
    fields: list
    #: What the client may still send, and what it has added to ours.
    window: int
    credit: int = 0
    body: bytearray = field(default_factory=bytearray)
    ended: bool = False
    reset_code: int | None = None

    @property
    def path(self):
        return dict(self.fields)[":path"]

    def head(self, *fields, status=200, end=False):
        self.trailers(*([(":status", str(status))] if status else []), *fields, end=end)

    def trailers(self, *fields, end=True):
        block = self.peer.encoder.encode([(n.encode(), v.encode()) for n, v in fields])
        pieces = [block[at : at + 16384] for at in range(0, len(block) or 1, 16384)]
        parts = [frames.HeadersFrame(self.id, pieces[0], flags=["END_STREAM"] * end)]
        parts += [frames.ContinuationFrame(self.id, piece) for piece in pieces[1:]]
        parts[-1].flags.add("END_HEADERS")
        self.peer.send(*parts)

    def data(self, data, end=False):
        self.peer.send(frames.DataFrame(self.id, data, flags=["END_STREAM"] * end))

    def answer(self, body=None):
        """Reply in full, by default with the request's path."""
        self.head()
        self.data(self.path.encode() if body is None else body, end=True)

    def reset(self, code):
        self.peer.send(frames.RstStreamFrame(self.id, code))

    def allow(self, size):
        self.window += size
        self.peer.send(frames.WindowUpdateFrame(self.id, size))


class Peer:
    """One connection. It answers SETTINGS and PING, and checks that windows are respected."""

    def __init__(self, sock, requests):
        self.sock = sock
        self.encoder = Encoder()
        self.streams = {}
        self.client_settings = {}
        self.pings = 0
        self.said_goodbye = self.closed = False
        #: Clear it to stop reading, from the next frame on.
        self.reading = Event()
        self.reading.set()
        self._requests = requests
        self._decoder = Decoder()
        self._writing = Semaphore()
        self._initial_window = 65535
        self._unconfirmed = Queue()

    def send(self, *parts):
        with self._writing:
            self.sock.sendall(b"".join(p if type(p) is bytes else p.serialize() for p in parts))

    def announce(self, settings):
        """Send settings, and return an event that is set once the client has taken them."""
        self._unconfirmed.put((settings, confirmed := Event()))
        self.send(frames.SettingsFrame(0, settings))
        return confirmed

    def change(self, settings):
        assert self.announce(settings).wait(PATIENCE)

    def sync(self):
        """Return once the client has taken in all that was sent."""
        self.change({})

    def go_away(self, last_stream_id, code=NO_ERROR):
        self.send(frames.GoAwayFrame(0, last_stream_id, code))

    def hang_up(self):
        self.sock.shutdown(2)

    def serve(self, settings):
        try:
            self.announce(settings)
            self.send(frames.WindowUpdateFrame(0, 2**30))
            with self.sock.makefile("rb") as source:
                source.read(24)
                while self.reading.wait() and len(head := source.read(9)) == 9:
                    frame, length = frames.Frame.parse_frame_header(memoryview(head), strict=True)
                    assert length <= 16384
                    if len(body := source.read(length)) == length:
                        frame.parse_body(memoryview(body))
                        self._take(frame)
        finally:
            self.closed = True

    def _take(self, frame):
        stream = self.streams.get(frame.stream_id)
        match frame:
            case frames.HeadersFrame():
                assert frame.stream_id > max(self.streams, default=0)
                fields = [tuple(map(_text, pair)) for pair in self._decoder.decode(frame.data)]
                stream = Stream(self, frame.stream_id, fields, self._initial_window)
                self.streams[stream.id] = stream
                self._requests.put(stream)
            case frames.DataFrame():
                stream.body += frame.data
                stream.window -= len(frame.data)
                assert stream.window >= 0 or not frame.data
            case frames.RstStreamFrame() if stream.reset_code is None:
                stream.reset_code = frame.error_code
            case frames.WindowUpdateFrame() if stream:
                stream.credit += frame.window_increment
            case frames.PingFrame() if "ACK" not in frame.flags:
                self.pings += 1
                self.send(frames.PingFrame(0, frame.opaque_data, flags=["ACK"]))
            case frames.SettingsFrame() if "ACK" in frame.flags:
                self._confirm(*self._unconfirmed.get_nowait())
            case frames.SettingsFrame():
                self.client_settings.update(frame.settings)
                self.send(frames.SettingsFrame(0, flags=["ACK"]))
            case frames.GoAwayFrame():
                self.said_goodbye = True
        if "END_STREAM" in frame.flags:
            stream.ended = True

    def _confirm(self, settings, confirmed):
        change = settings.get(INITIAL_WINDOW_SIZE, self._initial_window) - self._initial_window
        self._initial_window += change
        for stream in self.streams.values():
            stream.window += change
        confirmed.set()


def _text(value):
    return value if isinstance(value, str) else value.decode("latin-1")


class Http2Server(ScriptedServer):
    """Speaks HTTP/2 in clear text. New connections are sent ``settings``."""

    def __init__(self):
        super().__init__(self._greet)
        self.settings = {MAX_CONCURRENT_STREAMS: 100}
        self.peers = []
        self.requests = Queue()

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def take(self, count=None):
        """The next request to arrive on any connection, or a list of the next ``count``."""
        if count is None:
            return self.requests.get(timeout=PATIENCE)
        return [self.take() for _ in range(count)]

    def _greet(self, sock):
        self.peers.append(peer := Peer(sock, self.requests))
        peer.serve(self.settings)
