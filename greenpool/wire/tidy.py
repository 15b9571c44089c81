"""Rewrites a sloppy HTTP/1 head as the one that its sender meant.

The parser itself stays strict about framing, and a connection that needed this is not reused.
"""

import re

from greenpool.wire.errors import BadReply

_STATUS_LINE = re.compile(rb"(HTTP/1\.\d)[ \t]+(\d{3})(?:[ \t]+(.*))?", re.DOTALL)
_FIELD = re.compile(rb"([-!#$%&'*+.^_`|~0-9A-Za-z]+)[ \t]*:(.*)", re.DOTALL)
_AS_SPACES = bytes.maketrans(b"\r\0", b"  ")


def tidy(head: bytes) -> bytes:
    """Mend line ends, folding, spacing and repeated framing. Drop lines that are no field."""
    first, *lines = (line.rstrip(b"\r").translate(_AS_SPACES) for line in head.split(b"\n"))
    status = _STATUS_LINE.fullmatch(first)
    if status is None:
        raise BadReply(f"not an HTTP/1 status line: {first[:80]!r}")
    fields: list[tuple[bytes, list[bytes]]] = []
    for line in lines:
        if line.startswith((b" ", b"\t")) and fields:
            fields[-1][1].append(line.strip(b" \t"))
        elif match := _FIELD.fullmatch(line):
            fields.append((match[1], [match[2].strip(b" \t")]))
    version = b"HTTP/1.0" if status[1] == b"HTTP/1.0" else b"HTTP/1.1"
    mended = [b"%b %b %b" % (version, status[2], status[3] or b"")]
    mended += (b"%b: %b" % field for field in _framed_once([(n, b" ".join(v)) for n, v in fields]))
    return b"\r\n".join(mended) + b"\r\n\r\n"


def _framed_once(fields: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Leave one ``Transfer-Encoding`` or else one ``Content-Length``, as RFC 9112 ranks them."""
    others = []
    framing: dict[bytes, set[bytes]] = {b"transfer-encoding": set(), b"content-length": set()}
    for name, value in fields:
        if name.lower() in framing:
            framing[name.lower()].update(part.strip() for part in value.lower().split(b","))
        else:
            others.append((name, value))
    if codings := framing[b"transfer-encoding"] - {b"identity", b""}:
        return [*others, (b"Transfer-Encoding", b", ".join(sorted(codings)))]
    lengths = framing[b"content-length"]
    if len(lengths) > 1 or not all(length.isdigit() for length in lengths):
        raise BadReply(f"unusable Content-Length: {b', '.join(sorted(lengths))[:80]!r}")
    return [*others, *((b"Content-Length", length) for length in lengths)]
