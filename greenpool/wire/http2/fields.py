"""Header fields, between their text form and HTTP/2's lists."""

import re
from collections.abc import Sequence

from jh2.hpack import NeverIndexedHeaderTuple

from greenpool.wire.errors import BadReply
from greenpool.wire.messages import MAX_FIELDS, split_fields, too_many_fields

type Pair = tuple[bytes, bytes]

#: These describe an HTTP/1 connection, and RFC 9113 forbids them.
_CONNECTION_SPECIFIC = {"connection", "keep-alive", "proxy-connection", "upgrade"}
#: Kept out of the compression table, where their length could give them away.
_SECRET = {"authorization", "proxy-authorization"}

_is_well_formed = re.compile(r"(?:[-!#$%&'*+.^_`|~0-9a-z]+: [^\r\n\0]*\r\n)*").fullmatch


def to_pairs(fields: str) -> list[Pair]:
    """Return a request's fields with ``:authority`` first."""
    pairs: list[Pair] = []
    for name, value in split_fields(fields):
        name = name.lower()
        pair = (name.encode(), value.encode("latin-1"))
        if name == "host":
            pairs.insert(0, (b":authority", pair[1]))
        elif name in _SECRET:
            pairs.append(NeverIndexedHeaderTuple(*pair))
        elif name not in _CONNECTION_SPECIFIC and (name != "te" or value == "trailers"):
            pairs.append(pair)
    return pairs


def to_text(pairs: Sequence[Pair]) -> str:
    """Return a server's fields as text, having made sure that none can pass for two."""
    if len(pairs) > MAX_FIELDS:
        raise too_many_fields()
    text = b"\r\n".join([*map(b": ".join, pairs), b""]).decode("latin-1")
    if text.count("\n") != len(pairs) or not _is_well_formed(text):
        raise BadReply("a malformed header field")
    return text


def to_head(pairs: Sequence[Pair]) -> tuple[int, str]:
    """Return a reply's status, and its head as text."""
    name, status = pairs[0] if pairs else (b"", b"")
    if name != b":status" or len(status) != 3 or not status.isdigit():
        raise BadReply("the reply has no valid status")
    return int(status), f"HTTP/2 {status.decode()} \r\n{to_text(pairs[1:])}"
