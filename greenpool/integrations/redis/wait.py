"""Making a WAIT cover writes that went on another connection.

From Redis 7, WAIT covers what the server had done by its own connection's last replicated command.
Before that, it covers what the server had done by its connection's last command of any kind.
"""

from collections.abc import Callable
from typing import Any

import redis

#: What FUNCTION DUMP gives on a server that has no functions.
_NO_FUNCTIONS = bytes.fromhex("0a005d9b5c400f7fa2da")


def cover_earlier_writes(name: str, call: Callable[..., Any]) -> None:
    """``call`` a command that changes nothing, so that the wait ``name`` covers all before it.

    It raises if the server allows no such command. Yields.
    """
    try:
        call("FUNCTION", "RESTORE", _NO_FUNCTIONS, "APPEND")
        return
    except redis.ResponseError as error:
        reason = error.args[0].partition(", with args")[0]
    try:
        version, mode = _version_and_mode(call)
        if version < 7:
            return
        # A message reaches replicas in order with the writes, but not in a cluster, nor the AOF.
        if name == "WAIT" and mode == b"standalone":
            call("PUBLISH", "greenpool:wait", "")
            return
    except redis.ResponseError:
        pass
    raise redis.ResponseError(
        f"{name} would not cover your earlier writes: send it in a pipeline with them ({reason})"
    )


def _version_and_mode(call: Callable[..., Any]) -> tuple[int, bytes]:
    """Every user may say HELLO. Only a server older than 6.2 needs to be asked for INFO."""
    try:
        reply = call("HELLO")
    except redis.ResponseError:
        lines = call("INFO", "server").splitlines()
        facts = dict(line.removeprefix(b"redis_").partition(b":")[::2] for line in lines)
    else:
        facts = (
            reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
        )
    return int(facts[b"version"].partition(b".")[0]), facts.get(b"mode", b"")
