"""TLS settings, and handshakes that cooperate in any patch order."""

import os
import ssl
from collections.abc import Sequence
from typing import Any

import gevent.ssl
from gevent.monkey import get_original
from gevent.socket import socket

from greenpool.wire.contexts import cached_context, offering
from greenpool.wire.error_queue import isolate
from greenpool.wire.tcp import keep_from_children
from greenpool.wire.tracking import TrackedSocket, track_io

type Path = str | os.PathLike[str]
#: True: the system's authorities. False: none. Or a CA file or folder, or a whole context.
type Verify = bool | Path | ssl.SSLContext
#: A file with certificate and key, a pair of files, or a pair and the key's password.
type Cert = Path | tuple[Path, Path | None] | tuple[Path, Path | None, str | bytes]


#: What every context derives from, whether it was made before patching or after.
ANY_CONTEXT: type[ssl.SSLContext] = get_original("ssl", "SSLContext")


def client_context() -> ssl.SSLContext:
    """Return a context that judges certificates as Python's default does, and trusts nobody yet."""
    # gevent's class, whose setters still work if the process is patched afterwards.
    context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | ssl.VERIFY_X509_STRICT
    return context


class TLSSettings:
    """Checks ``verify`` and ``cert`` at once, and gives their context when one is needed."""

    def __init__(self, verify: Verify = True, cert: Cert | None = None) -> None:
        self._given = verify if isinstance(verify, ANY_CONTEXT) else None
        if self._given is not None and cert is not None:
            raise ValueError("cert cannot be added to an SSLContext: call its load_cert_chain()")
        parts = [*cert, None][:3] if isinstance(cert, (tuple, list)) else [cert, None, None]
        if len(parts) != 3:
            raise ValueError(
                "cert must be a path, (certificate, key) or (certificate, key, password)"
            )
        self._password: Any = parts[2]
        self._verify = verify is not False
        authorities = (
            None if isinstance(verify, (bool, ANY_CONTEXT)) else _existing("verify", verify)
        )
        own = (None if path is None else _existing("cert", path) for path in parts[:2])
        self._paths = (authorities, *own)
        self._last: ssl.SSLContext | None = None

    @property
    def verifies(self) -> bool:
        """Whether a server's certificate is checked."""
        return self._verify if self._given is None else self._given.verify_mode != ssl.CERT_NONE

    def context(self) -> ssl.SSLContext:
        """Return the context, which is built anew only when one of its files has changed."""
        if self._given is not None:
            return self._given
        defaults = (os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        try:
            key = (self._verify, self._password, defaults)
            self._last = cached_context(key, self._paths, self._build)
        except OSError:
            if self._last is None:  # otherwise the files are being replaced just now
                raise
        return self._last

    def _build(self) -> ssl.SSLContext:
        authorities, certificate, key = self._paths
        context = client_context()
        context.post_handshake_auth = True
        context.hostname_checks_common_name = False
        if not self._verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif authorities is None:
            context.load_default_certs()
        elif os.path.isdir(authorities):
            context.load_verify_locations(capath=authorities)
        else:
            context.load_verify_locations(cafile=authorities)
        if certificate is not None:
            context.load_cert_chain(certificate, key, self._password or _refuse_to_prompt)
        return context


def _existing(name: str, path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(
            f"{name} must be a path{', a bool or an SSLContext' * (name == 'verify')}, not {path!r}"
        )
    if not os.path.exists(os.path.expanduser(path)):
        raise FileNotFoundError(f"{name}: no such file or folder: {os.fspath(path)!r}")
    return os.path.abspath(os.path.expanduser(path))


def _refuse_to_prompt() -> str:
    raise ValueError("the client key is encrypted: pass cert=(certificate, key, password)")


def handshake[SSLSocketT: gevent.ssl.SSLSocket](
    sock: socket,
    context: ssl.SSLContext,
    hostname: str | None,
    kind: type[SSLSocketT],
    protocols: Sequence[str] | None = None,
) -> SSLSocketT:
    """Start TLS on ``sock``, which is closed if that fails. Yields.

    A standard context's own ``wrap_socket`` would return a socket that blocks the whole hub.
    """
    try:
        with offering(context, protocols):
            sock = secured = kind(
                sock, server_hostname=hostname, do_handshake_on_connect=False, _context=context
            )
        keep_from_children(secured).do_handshake()
    except BaseException:
        sock.close()
        raise
    isolate(secured)
    return secured


def holds_no_data(sock: Any) -> bool:
    """Say whether a readable TLS socket held only housekeeping, such as session tickets."""
    timeout = sock.gettimeout()
    sock.settimeout(0)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, ssl.SSLWantReadError)
    finally:
        sock.settimeout(timeout)
    return False


class TrackedSSLSocket(TrackedSocket, gevent.ssl.SSLSocket):
    """A TLS socket that records its I/O."""

    def unwrap(self) -> Any:
        self.activity.unfinished += 1  # or the next borrower would send in clear text
        return super().unwrap()


track_io(TrackedSSLSocket, gevent.ssl.SSLSocket)
