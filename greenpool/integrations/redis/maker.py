"""Connecting to Redis. greenpool opens the socket, and redis-py logs in on it."""

import math
import os
import re
import ssl
from collections.abc import Callable, Iterable
from typing import Any

import gevent
import gevent.ssl
import redis
from gevent.socket import socket
from redis.backoff import NoBackoff
from redis.retry import Retry

from greenpool.integrations.redis.private import LentSocket, PrivateConnection
from greenpool.integrations.redis.shared import SharedConnection
from greenpool.wire import tcp, tls
from greenpool.wire.channel import Channel
from greenpool.wire.contexts import cached_context
from greenpool.wire.threads import hang_up

#: Seconds that a dead peer may go unnoticed, where ``socket_timeout`` sets no limit.
READ_TIMEOUT = 60.0

_QUOTES_ARGUMENTS = re.compile("(.*?), with args beginning with")

type Address = tuple[str, int]


class Dialer:
    """Opens connections as ``settings``, a pool's ``connection_kwargs``, say at the time.

    ``locate`` gives the addresses to try in turn, in place of the one in the settings.
    """

    def __init__(
        self,
        connection_class: type[Any],
        locate: Callable[[], Iterable[Address]] | None,
    ) -> None:
        self.settings: dict[str, Any] = {}
        self._connection_class = connection_class
        self._locate = locate

    def open(self) -> tuple[Channel, Any]:
        """Return a channel that is logged in, and redis-py's connection that did it. Yields."""
        if self._locate is None:
            return self._open({})
        failure: Exception = redis.ConnectionError("there is no address to connect to")
        for host, port in self._locate():
            try:
                return self._open({"host": host, "port": port})
            except (OSError, redis.ConnectionError, redis.TimeoutError) as error:
                failure = error
        raise failure

    def _open(self, address: dict[str, Any]) -> tuple[Channel, Any]:
        # The pool spaces attempts, and a connection this new needs no health check.
        changes = {**address, "retry": Retry(NoBackoff(), 0), "health_check_interval": 0}
        login = self._connection_class(**self.settings | changes)
        with gevent.Timeout(login.socket_connect_timeout, TimeoutError("timed out")):
            sock = self._connect(login)
        try:
            channel = Channel(sock, login.socket_timeout or READ_TIMEOUT)
            lent = LentSocket(channel, login.socket_timeout, lambda: None)
            login._connect = lambda: lent
            try:
                login.connect()
            except redis.RedisError as error:
                # A server that does not know HELLO or AUTH quotes the password, and this is logged.
                if quoting := _QUOTES_ARGUMENTS.match(str(error)):
                    error.args = quoting.groups()
                raise
            finally:
                login.disconnect()
        except BaseException:
            hang_up(sock)
            raise
        return channel, login

    def _connect(self, login: Any) -> socket:
        if isinstance(login, redis.UnixDomainSocketConnection):
            return tcp.connect_unix(os.fspath(login.path), socket)
        context = self._context(login) if isinstance(login, redis.SSLConnection) else None
        sock = tcp.connect(login.host, login.port, socket)
        try:
            if self.settings.get("socket_keepalive") is not False:
                tcp.detect_dead_peer(sock, max(login.socket_timeout or 0, READ_TIMEOUT))
                if isinstance(options := self.settings.get("socket_keepalive_options"), dict):
                    for option, value in options.items():
                        sock.setsockopt(gevent.socket.IPPROTO_TCP, option, value)
        except BaseException:
            sock.close()
            raise
        if context is None:
            return sock
        return tls.handshake(sock, context, login.host.rstrip("."), gevent.ssl.SSLSocket)

    def _context(self, login: Any) -> ssl.SSLContext:
        check_hostname = bool(login.check_hostname)
        include = tuple(login.ssl_include_verify_flags or ())
        exclude = tuple(login.ssl_exclude_verify_flags or ())

        def build() -> ssl.SSLContext:
            context = tls.client_context()
            context.check_hostname = check_hostname
            context.verify_mode = login.cert_reqs
            for flag in include:
                context.verify_flags |= flag
            for flag in exclude:
                context.verify_flags &= ~flag
            context.load_default_certs()
            if login.ca_certs or login.ca_path or login.ca_data:
                context.load_verify_locations(login.ca_certs, login.ca_path, login.ca_data)
            if login.certfile or login.keyfile:
                # With no password at all, OpenSSL would ask for one on the terminal.
                password = login.certificate_password or ""
                context.load_cert_chain(login.certfile, login.keyfile, password)
            if login.ssl_min_version is not None:
                context.minimum_version = login.ssl_min_version
            if login.ssl_ciphers:
                context.set_ciphers(login.ssl_ciphers)
            return context

        key = (
            *("redis", check_hostname, include, exclude, login.cert_reqs, login.ca_data),
            *(login.certificate_password, login.ssl_min_version, login.ssl_ciphers),
        )
        paths = (login.ca_certs, login.ca_path, login.certfile, login.keyfile)
        return cached_context(key, paths, build)


class SharedMaker:
    multiplexed = True

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer

    def make_connection(self, uri: str) -> SharedConnection:
        channel, login = self._dialer.open()
        timeout = math.inf if login.socket_timeout is None else channel.timeout
        try:
            return SharedConnection(channel, login, place_of(login), timeout)
        except BaseException:
            channel.close()
            raise


class PrivateMaker:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer

    def make_connection(self, uri: str) -> PrivateConnection:
        return PrivateConnection(*self._dialer.open())


def place_of(connection: Any) -> str:
    """Return the path, or the host and port, that one of redis-py's connections leads to."""
    if isinstance(connection, redis.UnixDomainSocketConnection):
        return str(connection.path)
    return tcp.join_address(connection.host, connection.port)
