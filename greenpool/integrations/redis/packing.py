"""Turning commands into bytes, without copying large values."""

# mypy: allow-untyped-calls

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import hiredis
from redis.connection import AbstractConnection, PythonRespSerializer

from greenpool.integrations.redis.commands import Command

#: A value of this many bytes is sent from where it lies. Copying it would hold the event loop.
_LARGE_VALUE = 256 * 1024
#: redis-py's own limit on the small values that it gathers into one piece.
_GATHERED = 6000


class Packed(list[bytes]):
    """Commands as bytes, which remember what they say."""

    def __init__(self, pieces: list[bytes], commands: Sequence[Command]) -> None:
        super().__init__(pieces)
        self._pieces = pieces
        self._commands = commands

    def commands(self) -> Sequence[Command] | None:
        """Return the commands, unless the caller has changed the list and they are unknown."""
        return self._commands if self == self._pieces else None


def is_simple(command: Command) -> bool:
    """Say whether it is small, has a name of one word, and needs only hiredis to be packed."""
    for word in command:
        kind = type(word)
        if kind is str or kind is bytes:
            if len(word) > _LARGE_VALUE:
                return False
        elif kind is not int and kind is not float:
            return False
    return type(name := command[0]) is str and name.isalpha()


def pack(connection: AbstractConnection, commands: Iterable[Command], *, usual: bool) -> Packed:
    """``usual`` says that ``connection`` has redis-py's default encoding and packer."""
    commands = list(commands)
    pieces = []
    for command in commands:
        if usual and is_simple(command):
            pieces.append(hiredis.pack_command(tuple(command)))
        else:
            pieces += _pack_any(connection, command, usual)
    if max(map(len, pieces), default=0) <= _LARGE_VALUE:
        return Packed([b"".join(pieces)], commands)
    runs = groupby(pieces, lambda piece: len(piece) > _LARGE_VALUE)
    return Packed([p for large, run in runs for p in (run if large else [b"".join(run)])], commands)


def _pack_any(connection: AbstractConnection, command: Command, usual: bool) -> Any:
    # A buffer could change while it waits to be sent. redis-py also takes the length of a view in
    # items, and the server would run the bytes beyond that as commands.
    words = [bytes(w) if isinstance(w, (bytearray, memoryview)) else w for w in command]
    if usual and any(isinstance(w, (str, bytes)) and len(w) > _LARGE_VALUE for w in words):
        return PythonRespSerializer(_GATHERED, connection.encoder.encode).pack(*words)
    return AbstractConnection.pack_command(connection, *words)
