"""Small tools for tests. They work whether or not the process is monkey-patched."""

import inspect
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import gevent
from gevent import socket
from gevent.pool import Group

ROOT = Path(__file__).resolve().parent.parent


def eventually(predicate, timeout=10):
    """Yield until ``predicate()`` is true, and return what it gave."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"still {value!r} after {timeout} s: {_describe(predicate)}")
        gevent.sleep(0.005)
    return value


def _describe(function):
    try:
        return inspect.getsource(function).strip()
    except OSError, TypeError:
        return repr(function)


def open_descriptors():
    """How many file descriptors this process has open."""
    gevent.get_hub().loop.now()  # The hub opens its own on first use.
    return len(os.listdir("/dev/fd"))


def run_python(source, *args, timeout=60):
    """Run ``source`` in a fresh interpreter, yielding meanwhile, and return what it printed."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as directory:
        script, stdout, stderr = (Path(directory, name) for name in ("script.py", "out", "err"))
        script.write_text(textwrap.dedent(source), encoding="utf-8")
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        # Not gevent.subprocess: its SIGCHLD handler would reap other tests' children too.
        with stdout.open("wb") as out, stderr.open("wb") as err:
            process = subprocess.Popen(
                [sys.executable, "-u", str(script), *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, "PYTHONPATH": path},
            )
        deadline = time.monotonic() + timeout
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                gevent.sleep(0.01)
        finally:
            process.kill()
            process.wait()
        if status != 0:
            outcome = f"ran over {timeout} s" if status is None else f"exited with {status}"
            raise AssertionError(f"the script {outcome}\n{stdout.read_text()}{stderr.read_text()}")
        return stdout.read_text()


class ScriptedServer:
    """A loopback server in this process that runs ``handler(sock)`` for each connection.

    The socket is closed when the handler returns. An ``OSError`` only ends that connection, since
    clients may hang up or fail the handshake. ``tls`` is ``certs.server_context()`` or another
    ``gevent.ssl.SSLContext``.
    """

    host = "127.0.0.1"

    def __init__(self, handler, tls=None):
        self.accepted = 0
        self._handler = handler
        self._tls = tls
        self._sockets = set()
        self._greenlets = Group()

    @property
    def open(self):
        """Connections whose handler has not returned."""
        return len(self._sockets)

    def __enter__(self):
        self._listener = socket.socket()
        self._listener.bind((self.host, 0))
        self._listener.listen(1024)
        self.address = self._listener.getsockname()
        self.port = self.address[1]
        self._greenlets.spawn(self._accept)
        return self

    def __exit__(self, *exc_info):
        self._greenlets.kill()
        self._listener.close()
        while self._sockets:  # Those whose handler was killed before it began.
            self._sockets.pop().close()

    def _accept(self):
        while True:
            sock, _ = self._listener.accept()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.accepted += 1
            self._sockets.add(sock)
            self._greenlets.spawn(self._serve, sock)

    def _serve(self, plain):
        sock = plain
        try:
            if self._tls:
                sock = self._tls.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
                sock.do_handshake()
            self._handler(sock)
        except OSError:
            pass
        finally:
            sock.close()
            self._sockets.discard(plain)
