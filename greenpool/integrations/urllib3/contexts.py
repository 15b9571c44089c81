"""urllib3's TLS contexts, built by urllib3 but once per setting, and loaded once."""

import _ssl
import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gevent.ssl
import urllib3.connection
from urllib3.exceptions import SSLError
from urllib3.util import ssl_

from greenpool.integrations.urllib3.early_imports import mend_early_imports
from greenpool.integrations.urllib3.hooks import is_original
from greenpool.integrations.urllib3.sockets import TLS_SOCKETS, SSLSocket
from greenpool.wire.contexts import cached_context, file_versions
from greenpool.wire.dial import CooperativeContext
from greenpool.wire.tls import ANY_CONTEXT, handshake

#: Programs that want other ciphers replace the context factory in this module.
_stock: Any = urllib3.connection
_PLAIN_CONTEXTS = (gevent.ssl.SSLContext, ANY_CONTEXT)

#: For each context, what was last loaded into it.
_loaded: WeakKeyDictionary[ssl.SSLContext, dict[str, object]] = WeakKeyDictionary()


def is_plain(context: Any) -> bool:
    """Say whether ``context``, or else urllib3's default, leaves the handshake to ``ssl``.

    pyOpenSSL's and truststore's do not: they must make their own sockets.
    """
    if context is None:
        context = ssl_.SSLContext
        if context not in _PLAIN_CONTEXTS:
            return False
    wrap = getattr(context, "wrap_socket", None)
    return (
        is_original(getattr(wrap, "__func__", wrap))
        and context.sslsocket_class in TLS_SOCKETS
        and not ssl_.IS_PYOPENSSL
    )


def can_proxy_contexts(kind: Any) -> bool:
    """Say whether only urllib3 would see a ``ContextProxy``. A hook expects a real context."""
    return (
        is_original(kind.connect)
        and is_original(_stock.ssl_wrap_socket)
        and is_original(_stock._ssl_wrap_socket_and_match_hostname)
    )


def _passed_on(name: str) -> Any:
    native = getattr(_ssl._SSLContext, name)  # its setter works in any patch order

    def set_(self: ContextProxy, value: Any) -> None:
        if value != getattr(self._context, name):
            native.__set__(self._context, value)

    return property(lambda self: getattr(self._context, name), set_)


class ContextProxy(CooperativeContext):
    """Lets urllib3 set a context up as it always does, but loads no file twice."""

    verify_mode = _passed_on("verify_mode")
    check_hostname = _passed_on("check_hostname")

    def set_alpn_protocols(self, protocols: Sequence[str]) -> None:
        self._protocols = protocols

    def load_verify_locations(self, cafile: Any, capath: Any, cadata: Any) -> None:
        self._load("load_verify_locations", (cafile, capath), cadata)

    def load_cert_chain(self, certfile: Any, keyfile: Any, password: Any = None) -> None:
        self._load("load_cert_chain", (certfile, keyfile), password)

    def wrap_socket(self, sock: Any, server_hostname: str | None) -> Any:
        return handshake(sock, self._context, server_hostname, SSLSocket, self._protocols)

    def _load(self, method: str, paths: tuple[Any, Any], extra: Any) -> None:
        loaded = _loaded.setdefault(self._context, {})
        wanted = (paths, file_versions(*paths), extra)
        if loaded.get(method) != wanted:
            loaded.pop(method, None)
            getattr(self._context, method)(*paths, extra)
            loaded[method] = wanted


@contextmanager
def context_proxies(connection: Any) -> Iterator[None]:
    """Have an ``HTTPSConnection`` use a ``ContextProxy`` for each handshake, for one connect."""
    given, config = connection.ssl_context, connection.proxy_config
    proxy = connection.proxy
    try:
        checks = (connection.assert_hostname, connection.assert_fingerprint)
        identity = (connection.cert_file, connection.key_file, connection.key_password)
        connection.ssl_context = ContextProxy(given or _default(connection, checks, identity))
        if proxy is not None and proxy.scheme == "https" and config is not None:
            outer = config.ssl_context
            if outer is None and (given is None or connection.proxy_is_tunneling):
                checks = (config.assert_hostname, config.assert_fingerprint)
                outer = _default(connection, checks, (None, None, None))
            connection.proxy_config = config._replace(ssl_context=outer and ContextProxy(outer))
        yield
    finally:
        connection.ssl_context, connection.proxy_config = given, config


def _default(connection: Any, checks: tuple[Any, Any], identity: tuple[Any, ...]) -> ssl.SSLContext:
    """Return the context that urllib3 would make. Its key has all that urllib3 will put in it."""
    paths = (connection.ca_certs, connection.ca_cert_dir)
    data = connection.ca_cert_data
    settings = (
        ssl_.resolve_ssl_version(connection.ssl_version),
        ssl_.resolve_cert_reqs(connection.cert_reqs),
        connection.ssl_minimum_version,
        connection.ssl_maximum_version,
    )
    system = () if any(paths) or data else ssl.get_default_verify_paths()[:2]
    key = (
        settings,
        tuple(map(_hashable, (data, *identity))),
        checks[0] is None and not checks[1],
        os.environ.get("SSLKEYLOGFILE"),
        _stock.create_urllib3_context,
    )
    files = (*paths, *system, *identity[:2])
    return cached_context(key, files, partial(_build, settings, (*paths, data)))


def _hashable(value: Any) -> Any:
    return bytes(value) if isinstance(value, (bytearray, memoryview)) else value


def _build(settings: tuple[Any, ...], authorities: tuple[Any, ...]) -> ssl.SSLContext:
    mend_early_imports()
    version, mode, lowest, highest = settings
    context: ssl.SSLContext = _stock.create_urllib3_context(
        ssl_version=version, cert_reqs=mode, ssl_minimum_version=lowest, ssl_maximum_version=highest
    )
    if not any(authorities):
        context.load_default_certs()
        return context
    try:
        ContextProxy(context).load_verify_locations(*authorities)
    except OSError as error:
        raise SSLError(error) from error
    return context
