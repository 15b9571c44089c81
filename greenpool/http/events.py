"""Server-sent events, by the rules of the WHATWG HTML standard."""

import codecs
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from greenpool.http.lines import split
from greenpool.wire.errors import TooLarge

#: More digits than this make a delay of centuries.
_MAX_RETRY_DIGITS = 15
#: A named tuple's own constructor is written in Python, which a stream of small events would feel.
_new = tuple.__new__


class Event(NamedTuple):
    """One server-sent event."""

    data: str
    event: str = "message"
    #: The last ID that the stream gave. Send it as ``Last-Event-ID`` to resume after this event.
    id: str = ""
    #: The milliseconds that the server last asked clients to wait before they reconnect.
    retry: int | None = None

    def json(self) -> Any:
        return json.loads(self.data)


def parse_events(pieces: Iterable[bytes], limit: float) -> Iterator[Event]:
    """Give each event. One that the stream ends in the middle of is dropped."""
    text = _with_line_feeds(codecs.iterdecode(pieces, "utf-8-sig", "replace"))
    data: list[str] = []
    size = 0
    kind = last_id = ""
    retry = None
    for line in chain.from_iterable(split(text, "\n", limit, unended=False)):
        if not line:
            if data:
                yield _new(Event, ("\n".join(data), kind or "message", last_id, retry))
            data, size, kind = [], 0, ""
            continue
        name, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if name == "data":
            data.append(value)
            if (size := size + len(line)) > limit:
                raise TooLarge(f"an event is over max_body_size, {limit} bytes")
        elif name == "event":
            kind = value
        elif name == "id" and "\0" not in value:
            last_id = value
        elif name == "retry" and value.isascii() and value.isdigit():
            retry = int(value) if len(value) <= _MAX_RETRY_DIGITS else retry


def _with_line_feeds(pieces: Iterable[str]) -> Iterator[str]:
    """A CR ends its line at once, so an LF that comes in the next piece has to be skipped."""
    after_return = False
    for piece in pieces:
        rest = piece.removeprefix("\n") if after_return else piece
        after_return = piece.endswith("\r")
        # Looking for one character is far quicker than looking for two.
        yield rest.replace("\r\n", "\n").replace("\r", "\n") if "\r" in rest else rest
