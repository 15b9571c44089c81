"""The connection object that redis-py is given.

redis-py takes a connection before it says what it will send, so a handle starts with no socket.
For an ordinary command or pipeline it borrows a shared connection until the replies have come. For
anything else it borrows a private one, and is a stock connection on that until it is released.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import hiredis
import redis
from redis.connection import AbstractConnection

from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.hubs import FOREVER, wait_until
from greenpool.integrations.redis.callers import is_closing_client
from greenpool.integrations.redis.commands import (
    SHAREABLE,
    WAITS,
    Command,
    Session,
    can_share,
    login_of,
    name_of,
)
from greenpool.integrations.redis.exchange import Exchange, Transaction
from greenpool.integrations.redis.lender import Lender, SharedLoan, borrow
from greenpool.integrations.redis.packing import Packed, is_simple, pack
from greenpool.integrations.redis.private import LentSocket
from greenpool.integrations.redis.wait import cover_earlier_writes

#: A reply of one of these kinds is followed by a reconnect, if redis-py asks for one.
_WORTH_RECONNECTING = (redis.ConnectionError, redis.ReadOnlyError)
#: What to do in place of each command that is no use with nothing after it on its connection.
_ADVICE = {
    "SELECT": "make a pool with db=, or use `with redis.client() as client`",
    "AUTH": "make a pool with username= and password=",
    "MULTI": "use pipeline()",
    "WATCH": "use pipeline()",
}


class Handle(AbstractConnection):
    """Used by one caller at a time. Sending and reading may yield."""

    #: While a caller has it: the list of spare handles that it goes back to.
    home: list[Handle] | None = None

    def __init__(self, lender: Lender, settings: dict[str, Any]) -> None:
        self._lender = lender
        #: What it has sent on a shared connection, until the replies are collected.
        self._sent: tuple[SharedLoan, Exchange] | None = None
        #: Replies from a shared connection that have yet to be read, the next one last.
        self._replies: list[Any] = []
        #: Its last command has not had its replies, or it has been disconnected since.
        self._unfinished = False
        #: The shared connections of the last command, and of the last refusal.
        self._last: Any = None
        self._refused_by: Any = None
        #: It uses only private connections from now until it is released.
        self._private = False
        self._socket: LentSocket | None = None
        self._session = Session()
        # Each waiting caller has a handle, and most never need a parser's buffer.
        changes: dict[str, Any] = {"socket_read_size": 0, "redis_connect_func": _attach_parser}
        super().__init__(**settings | changes)
        encoder = self.encoder
        self._decodes = bool(encoder.decode_responses)
        self._codec = (encoder.encoding, encoder.encoding_errors)
        self._usual = self._codec == ("utf-8", "strict") and not settings.get("command_packer")

    def send_command(self, *args: Any, **options: Any) -> None:
        if self._usual and not self._private and is_simple(args) and args[0] in SHAREABLE:
            data = hiredis.pack_command(args)
            self._share(Exchange([data], len(data), 1))
        else:
            self.send_packed_command(self.pack_command(*args), options.get("check_health", True))

    def pack_command(self, *args: Any) -> Packed:
        return pack(self, [args], usual=self._usual)

    def pack_commands(self, commands: Iterable[Command]) -> Packed:
        return pack(self, commands, usual=self._usual)

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        commands = command.commands() if isinstance(command, Packed) else None
        if commands is not None and not self._private and can_share(commands):
            if commands:
                kind = Transaction if name_of(commands[0]) == "MULTI" else Exchange
                self._share(kind(list(command), sum(map(len, command)), len(commands)))
            return
        self._go_private()
        if self._socket is None:
            self.connect()
        elif check_health:
            self.check_health()
        if commands and name_of(commands[0]) in WAITS and self._session.at_rest:
            cover_earlier_writes(name_of(commands[0]), self._call)
        self._session.send(commands)
        super().send_packed_command(command, check_health=False)

    def read_response(self, disable_decoding: bool = False, **options: Any) -> Any:
        decode = self._decodes and not disable_decoding
        replies = self._replies
        if not replies:
            if (sent := self._sent) is None:
                return self._read_private(disable_decoding, options)
            if decode and (exchange := sent[1]).decode is None and exchange.missing == 1:
                exchange.decode, decode = True, False  # hiredis is quicker at it
            replies = self._replies = self._collect(sent)
        reply = replies.pop()
        if isinstance(reply, Exception):
            if isinstance(reply, _WORTH_RECONNECTING):
                self._refused_by = self._last
                self._check_for_failover(reply)
            try:
                raise reply
            finally:
                del reply  # or this frame and the error's traceback would form a cycle
        return _decoded(reply, *self._codec) if decode else reply

    def can_read(self, timeout: float | None = 0) -> bool:
        if self._replies:
            return True
        if self._sent is not None:
            exchange = self._sent[1]
            wait_until(lambda: exchange.over, FOREVER if timeout is None else timeout)
            return exchange.over
        if not self._private:
            return False
        if super().can_read(0):
            return True
        try:
            return self._socket is not None and self._socket.readable(timeout)
        except OSError as error:
            self.disconnect()
            raise redis.ConnectionError(f"Error while reading from socket: {error}") from error

    def connect(self) -> None:
        if self._private:
            super().connect()
        else:
            self._lender.shared.restore(borrow(self._lender.shared))

    def disconnect(self, *args: Any, **options: Any) -> None:
        """Drop what is unread. A shared connection lives on, unless its server is refusing work."""
        if self._refused_by is not None:
            self._refused_by.retire()
            self._lender.stop_joining()
        self._leave_shared()
        self._unfinished = True
        if self._private:
            self._socket = None
            super().disconnect(*args, **options)

    def register_connect_callback(self, callback: Any) -> None:
        """Only a subscriber does this."""
        self._go_private()
        super().register_connect_callback(callback)

    def finish(self) -> bool:
        """Give back whatever it holds, and say whether another caller may have it.

        It may not unless its work ended normally. A greenlet may still be inside it, or be about
        to retry on it, as when one greenlet closes the subscriber that another is listening to.
        """
        if self._private:
            return self._finish_private()
        if self._unfinished or self._replies or self._refused_by is not None:
            self._leave_shared()
            return False
        return True

    def _finish_private(self) -> bool:
        session, connected = self._session, self._socket is not None
        reusable = connected and session.clean and not self._unfinished
        self.disconnect()
        self._private = self._unfinished = False
        if connected and session.only is not None:
            self._refuse_if_pointless(session.only)
        return reusable

    def _call(self, *command: Any) -> Any:
        self.send_command(*command, check_health=False)
        return self._read_private(True, {})

    def _share(self, exchange: Exchange) -> None:
        if self._sent is not None:
            self._collect_early(self._sent)
        self._unfinished = True
        loan = self._lender.send(exchange)
        self._sent = loan, exchange
        if loan.connection is not self._last:
            self._last = loan.connection
            self._resp2_fallback = loan.connection.fell_back

    def _collect(self, sent: tuple[SharedLoan, Exchange]) -> list[Any]:
        """Wait for the replies, leave the loan, and return them with the first one last."""
        loan, exchange = sent
        try:
            loan.connection.wait(exchange)
        except BaseException:
            self._leave_shared()
            raise
        if self._sent is sent:  # unless another greenlet has disconnected it meanwhile
            self._sent, self._unfinished = None, exchange.error is not None
            self._lender.leave(loan)
        replies = exchange.replies
        if exchange.error is not None:
            replies.append(exchange.error)
            exchange.error = None
        replies.reverse()
        return replies

    def _collect_early(self, sent: tuple[SharedLoan, Exchange]) -> None:
        """The next command may take another connection, and must not overtake this one."""
        self._replies[:0] = self._collect(sent)

    def _leave_shared(self) -> None:
        sent, self._sent, self._replies, self._refused_by = self._sent, None, [], None
        if sent is not None:
            loan, exchange = sent
            loan.connection.abandon(exchange)
            self._lender.leave(loan)

    def _go_private(self) -> None:
        if self._sent is not None:
            self._collect_early(self._sent)
        self._private = True

    def _connect(self) -> LentSocket:
        """redis-py calls this for a socket."""
        token = borrow(self._lender.private)
        login = token.connection.login  # type: ignore[attr-defined]
        for name in ("host", "port", "protocol", "handshake_metadata", "_resp2_fallback"):
            if hasattr(login, name):
                setattr(self, name, getattr(login, name))
        self._parser.parse_error = login._parser.parse_error
        self._session = Session()
        end = partial(_end_loan, self._lender.private, token, self._session)
        self._socket = LentSocket(token.raw, self.socket_timeout, end)
        return self._socket

    def _read_private(self, disable_decoding: bool, options: dict[str, Any]) -> Any:
        if not self._private:
            raise redis.ConnectionError("No reply is awaited on this connection")
        session = self._session
        try:
            reply = super().read_response(disable_decoding, **options)
        except redis.ResponseError as error:
            session.receive(refused=True)
            if isinstance(error, _WORTH_RECONNECTING):
                session.spoil()
            self._check_for_failover(error)
            raise
        session.receive(refused=False)
        return reply

    def _check_for_failover(self, error: Exception) -> None:
        if self._lender.expects_master and (
            isinstance(error, redis.ReadOnlyError) or "instance state changed" in str(error)
        ):
            self._lender.retire_all()
            self.disconnect()
            raise redis.ConnectionError("The previous master is now a slave") from error

    def _refuse_if_pointless(self, command: Command) -> None:
        """The caller expects these to apply to its next commands, which would then do harm."""
        name = name_of(command) if (user := login_of(command)) is None else "AUTH"
        if name not in _ADVICE or is_closing_client():
            return
        if name == "SELECT" and int(command[1] if command[1:] else -1) == int(self.db or 0):
            return
        if name == "AUTH" and self._is_own_user(user):
            return
        raise redis.RedisError(
            f"{name} would not apply to later commands, which use other connections:"
            f" {_ADVICE[name]}"
        )

    def _is_own_user(self, name: Any) -> bool:
        encode = self.encoder.encode
        return not self.credential_provider and encode(name) == encode(self.username or "default")


class TCPHandle(Handle, redis.Connection):
    pass


class TLSHandle(Handle, redis.SSLConnection):
    pass


class UnixHandle(Handle, redis.UnixDomainSocketConnection):
    pass


#: The handle that stands in for each of redis-py's connection classes.
HANDLES: dict[type, Callable[..., Handle]] = {
    redis.Connection: TCPHandle,
    redis.SSLConnection: TLSHandle,
    redis.UnixDomainSocketConnection: UnixHandle,
}


def _attach_parser(handle: Handle) -> None:
    """This is all that is left of logging in, on a connection that has done so already."""
    handle._parser.on_connect(handle)


def _end_loan(pool: URIPool[Any], token: Token[Any], session: Session) -> None:
    if session.clean:
        pool.restore(token)
    else:
        pool.discard(token)


def _decoded(reply: Any, encoding: str, errors: str) -> Any:
    """Return what hiredis would have, had it been told to decode ``reply``."""
    if type(reply) is bytes:
        return reply.decode(encoding, errors)
    if type(reply) is list:
        return [
            item.decode(encoding, errors)
            if type(item) is bytes
            else _decoded(item, encoding, errors)
            for item in reply
        ]
    if type(reply) is dict:
        keys, values = _decoded([list(reply), list(reply.values())], encoding, errors)
        return dict(zip(keys, values, strict=True))
    return reply
