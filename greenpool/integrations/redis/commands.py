"""Which commands may share a connection, and what the others leave behind on theirs.

A command that is not listed here is taken both to block and to change its connection.
"""

from collections.abc import Sequence
from typing import Any

type Command = Sequence[Any]


def _names(text: str) -> frozenset[str]:
    """Split a list of commands, in which a bar joins a command to its subcommand."""
    return frozenset(name.replace("|", " ") for name in text.split())


#: Each of these gets one reply at once, and leaves the connection as it was.
SHAREABLE = _names("""
    COPY DEL DELEX DELIFEQ DIGEST DUMP EXISTS EXPIRE EXPIREAT EXPIRETIME KEYS MOVE OBJECT PERSIST
    PEXPIRE PEXPIREAT PEXPIRETIME PTTL RANDOMKEY RENAME RENAMENX RESTORE SCAN SORT SORT_RO TOUCH TTL
    TYPE UNLINK
    APPEND DECR DECRBY GET GETDEL GETEX GETRANGE GETSET INCR INCRBY INCRBYFLOAT LCS MGET MSET MSETEX
    MSETNX PSETEX SET SETEX SETNX SETRANGE STRLEN SUBSTR
    BITCOUNT BITFIELD BITFIELD_RO BITOP BITPOS GETBIT SETBIT PFADD PFCOUNT PFMERGE
    HDEL HEXISTS HEXPIRE HEXPIREAT HEXPIRETIME HGET HGETALL HGETDEL HGETEX HINCRBY HINCRBYFLOAT
    HKEYS HLEN HMGET HMSET HPERSIST HPEXPIRE HPEXPIREAT HPEXPIRETIME HPTTL HRANDFIELD HSCAN HSET
    HSETEX HSETNX HSTRLEN HTTL HVALS
    LINDEX LINSERT LLEN LMOVE LMPOP LPOP LPOS LPUSH LPUSHX LRANGE LREM LSET LTRIM RPOP RPOPLPUSH
    RPUSH RPUSHX
    SADD SCARD SDIFF SDIFFSTORE SINTER SINTERCARD SINTERSTORE SISMEMBER SMEMBERS SMISMEMBER SMOVE
    SPOP SRANDMEMBER SREM SSCAN SUNION SUNIONSTORE
    ZADD ZCARD ZCOUNT ZDIFF ZDIFFSTORE ZINCRBY ZINTER ZINTERCARD ZINTERSTORE ZLEXCOUNT ZMPOP ZMSCORE
    ZPOPMAX ZPOPMIN ZRANDMEMBER ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZRANGESTORE ZRANK ZREM
    ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE
    ZREVRANK ZSCAN ZSCORE ZUNION ZUNIONSTORE
    GEOADD GEODIST GEOHASH GEOPOS GEORADIUS GEORADIUS_RO GEORADIUSBYMEMBER GEORADIUSBYMEMBER_RO
    GEOSEARCH GEOSEARCHSTORE
    XACK XACKDEL XADD XAUTOCLAIM XCLAIM XDEL XDELEX XGROUP XINFO XLEN XPENDING XRANGE XREVRANGE
    XSETID XTRIM
    EVAL EVAL_RO EVALSHA EVALSHA_RO FCALL FCALL_RO SCRIPT|EXISTS SCRIPT|FLUSH SCRIPT|LOAD
    PUBLISH PUBSUB SPUBLISH
    COMMAND DBSIZE ECHO FLUSHALL FLUSHDB INFO LASTSAVE MEMORY PING ROLE TIME
    CLUSTER|INFO CLUSTER|KEYSLOT CLUSTER|NODES CLUSTER|SHARDS CLUSTER|SLOTS
""")
_SHAREABLE_MODULES = ("JSON.", "BF.", "CF.", "CMS.", "TOPK.", "TDIGEST.")
#: These can be shared unless they have the BLOCK option.
_STREAM_READS = _names("XREAD XREADGROUP")
#: These wait until the writes that were made on their own connection are safe.
WAITS = _names("WAIT WAITAOF")

#: These need a connection to themselves, but leave it as it was.
_TRACELESS = _names("""
    BLMOVE BLMPOP BLPOP BRPOP BRPOPLPUSH BZMPOP BZPOPMAX BZPOPMIN MIGRATE
    ACL BGREWRITEAOF BGSAVE CONFIG FUNCTION LATENCY MODULE SAVE SCRIPT|KILL SENTINEL SLOWLOG SWAPDB
    CLIENT|GETNAME CLIENT|ID CLIENT|INFO CLIENT|KILL CLIENT|LIST CLIENT|PAUSE CLIENT|UNBLOCK
    CLIENT|UNPAUSE
""").union(SHAREABLE, _STREAM_READS, WAITS)
_TRACELESS_MODULES = (*_SHAREABLE_MODULES, "FT.", "TS.")
#: What these do to the connection depends on their subcommand.
_CONTAINERS = _names("CLIENT CLUSTER SCRIPT")
_KNOWN = _TRACELESS | _names("MULTI EXEC WATCH UNWATCH")


def name_of(command: Command) -> str:
    """Return a command's name in capitals, with its subcommand if that matters."""
    if type(first := command[0]) is str and first in _KNOWN:
        return first
    words = _text(first).split() or [""]
    if words[0] not in _CONTAINERS:
        return words[0]
    return " ".join([*words, *map(_text, command[1:2])][:2])


def can_share(commands: Sequence[Command]) -> bool:
    """Say whether these commands, sent as one piece, can go on a shared connection."""
    if len(commands) > 1 and (name_of(commands[0]), name_of(commands[-1])) == ("MULTI", "EXEC"):
        commands = commands[1:-1]
    for command in commands:
        if (name := name_of(command)) in SHAREABLE or name.startswith(_SHAREABLE_MODULES):
            continue
        if name not in _STREAM_READS or any("BLOCK" in _text(word).split() for word in command):
            return False
    return True


def login_of(command: Command) -> Any:
    """Return the user whom an AUTH or HELLO logs in as, or ``None``."""
    if (name := name_of(command)) not in ("AUTH", "HELLO"):
        return None
    first = command[0]  # which redis-py splits at its spaces
    words = [*(first.split() if isinstance(first, (str, bytes)) else [first]), *command[1:]]
    if name == "AUTH":
        return words[1] if words[2:] else "default"
    for at in (2, 4):  # after the version, or after that and SETNAME
        if words[at + 1 :] and _text(words[at]) == "AUTH":
            return words[at + 1]
    return None


def _text(word: object) -> str:
    if isinstance(word, (bytes, bytearray, memoryview)):
        word = bytes(word).decode("latin-1")
    return str(word).upper()


class Session:
    """What one loan has done to a private connection."""

    def __init__(self) -> None:
        self._unanswered = 0
        self._changed = False
        #: Those of WATCH, MULTI and ASKING that are still in force.
        self._open: set[str] = set()
        self._transactional = False
        self._first: Command | None = None
        self._sent = self._accepted = 0

    @property
    def only(self) -> Command | None:
        """The start of the loan's command, if it had only one and the server accepted that."""
        return self._first if self._sent == self._accepted == 1 else None

    @property
    def at_rest(self) -> bool:
        """Whether a command sent now would be run at once, and get the next reply."""
        return not self._unanswered and "MULTI" not in self._open

    @property
    def clean(self) -> bool:
        """Whether the connection is as it was lent."""
        return not (self._unanswered or self._changed or self._open)

    def send(self, commands: Sequence[Command] | None) -> None:
        """Note ``commands`` before they are sent. ``None`` stands for bytes of unknown meaning."""
        if commands is None:
            self._changed = True
            return
        for command in commands:
            self._first = self._first or command[:7]
            self._sent += 1
            self._unanswered += 1
            if tuple(command) != ("HELLO",):  # with no arguments, it only asks
                self._follow(name_of(command))

    def receive(self, *, refused: bool) -> None:
        """Note a reply."""
        self._unanswered -= 1
        if refused:
            self._changed |= self._transactional  # the refused one may have been UNWATCH
        else:
            self._accepted += 1

    def spoil(self) -> None:
        """Keep the connection from being lent again."""
        self._changed = True

    def _follow(self, name: str) -> None:
        self._open.discard("ASKING")
        if name in ("WATCH", "MULTI", "ASKING"):
            self._open.add(name)
            self._transactional = True
        elif name in ("EXEC", "DISCARD"):
            if "MULTI" in self._open:
                self._open.clear()
        elif name == "UNWATCH":
            self._open.discard("WATCH")
        elif name not in _TRACELESS and not name.startswith(_TRACELESS_MODULES):
            self._changed = True
