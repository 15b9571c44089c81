"""Cutting a body that arrives in pieces into lines."""

from collections.abc import Iterable, Iterator
from typing import Any

from greenpool.wire.errors import TooLarge


def split(
    pieces: Iterable[Any], delimiter: Any, limit: float, *, unended: bool = True
) -> Iterator[list[Any]]:
    """Give the lines that each piece completes. ``unended``: also a last one with no delimiter."""
    join = delimiter[:0].join
    held: list[Any] = []  # the start of a line, in pieces so that a long one stays linear
    size = 0
    tail = delimiter[:0]  # the last of it, in which a delimiter may have begun
    for piece in pieces:
        lines = (tail + piece).split(delimiter)
        rest = lines.pop()
        if lines:
            lines[0] = join([*held, lines[0]])
            held, size = [], 0
            yield lines
        cut = max(len(rest) - len(delimiter) + 1, 0)
        held.append(rest[:cut])
        tail = rest[cut:]
        if (size := size + cut) > limit:
            raise TooLarge(f"a line is over max_body_size, {limit} bytes")
    if unended and (last := join([*held, tail])):
        yield [last]
