"""Keeping one TLS connection's failure from being raised by another.

OpenSSL has one queue of errors for each thread, and so for all of its greenlets. It asks that the
queue be empty before each read or write, or else it blames the old error for a call that would
only have blocked. Python does not see to that, and leaves a broken pipe there itself.
Any other library that uses OpenSSL, such as libpq, may leave errors too.

Handshakes need no help, because OpenSSL empties the queue for them. Nothing here yields.
"""

import _ssl
import ssl
from collections.abc import Callable
from typing import Any


def _openssls_own() -> Callable[[], object]:
    import ctypes

    # A process may hold several copies of OpenSSL. This finds the one that ``ssl`` is linked to.
    clear = ctypes.PyDLL(_ssl.__file__).ERR_clear_error
    clear.restype = None
    return clear


def _by_failing() -> Callable[[], object]:
    """Python empties the queue when it reports this refusal, which takes ten times as long."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unused = context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost")

    def clear() -> None:
        try:
            unused.verify_client_post_handshake()
        except ssl.SSLError:
            pass

    return clear


try:
    _clear = _openssls_own()
except AttributeError, ImportError, OSError:  # this Python hides OpenSSL's functions
    _clear = _by_failing()


def isolate(sock: Any) -> None:
    """Have each layer of TLS on ``sock`` report only its own errors, and leave none behind."""
    # urllib3's TLS inside TLS has one layer in each of these attributes.
    for layer in (getattr(sock, "socket", sock), getattr(sock, "sslobj", sock)):
        if type(tls := getattr(layer, "_sslobj", None)).__module__ == _ssl.__name__:
            layer._sslobj = _Isolated(tls)


class _Isolated:
    """Stands in for the object through which a socket makes all its calls to OpenSSL."""

    def __init__(self, tls: Any) -> None:
        vars(self).update(
            _tls=tls, read=_cleanly(tls.read), write=_cleanly(tls.write), pending=tls.pending
        )

    def shutdown(self) -> Any:
        return _cleanly(self._tls.shutdown)()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tls, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._tls, name, value)


def _cleanly(call: Callable[..., Any]) -> Callable[..., Any]:
    def clean(*args: Any) -> Any:
        _clear()
        try:
            return call(*args)
        except OSError:
            _clear()
            raise

    return clean
