"""Runs a server program in a temporary directory, on free loopback ports."""

import os
import pwd
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import gevent
from gevent import socket

HOST = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes a port during a restart.
_unused_ports = random.SystemRandom().sample(range(12000, 30000), 18000)


class ServerMissing(Exception):
    """The server's program is not installed."""


class PortTaken(RuntimeError):
    """Another process bound a port between our choosing it and the server starting."""


def free_port():
    """A port that is free now, and that this process has not been given before."""
    while True:
        port = _unused_ports.pop()
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


def find_program(name, package, directories=()):
    """The path of ``name``, from ``directories``, ``PATH`` or the system's sbin folders."""
    search = [*map(str, directories), *os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"]
    program = shutil.which(name, path=os.pathsep.join(search))
    if program is None:
        raise ServerMissing(f"{name} is not installed (Debian package: {package})")
    return program


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


class Server:
    """A server process. Subclasses give ``command``, and may give ``prepare`` and ``is_ready``.

    Starting and stopping yield. ``user`` applies only to root, whom some servers refuse to run as.
    """

    host = HOST
    port_names = ("port",)  # Each becomes an attribute that holds a free port.
    port_taken_message = "already in use"
    stop_signal = signal.SIGTERM
    start_timeout = 30

    def __init__(self, *, user=None):
        self._account = pwd.getpwnam(user) if user and os.geteuid() == 0 else None
        self._process = None

    def prepare(self):
        """Fill ``self.directory``, once, before ports are chosen."""

    def command(self):
        """Write any configuration and return the arguments that run in the foreground."""
        raise NotImplementedError

    def is_ready(self):
        return all(is_listening(getattr(self, name)) for name in self.port_names)

    @property
    def pid(self):
        return self._process.pid

    def log(self):
        """What the server has printed since it last started."""
        return (self.directory / "output.log").read_text(errors="replace")

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"greenpool-{type(self).__name__.lower()}-"))
        try:
            if self._account:
                os.chown(self.directory, self._account.pw_uid, self._account.pw_gid)
            self.prepare()
            self._start_on_free_ports()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory)

    def _start_on_free_ports(self):
        for retries in reversed(range(5)):
            for name in self.port_names:
                setattr(self, name, free_port())
            try:
                return self.start()
            except PortTaken:
                if not retries:
                    raise

    def start(self):
        """Start on the ports already chosen, and wait until the server is ready."""
        self._process = self._spawn(self.command())
        deadline = time.monotonic() + self.start_timeout
        while True:
            gevent.sleep(0.02)
            ready = self.is_ready()
            taken = self.port_taken_message in self.log()
            if taken or self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                error = PortTaken if taken else RuntimeError
                raise error(f"{type(self).__name__} did not start:\n{self.log()}")
            if ready:
                return

    def stop(self):
        if self._process is None:
            return
        process, self._process = self._process, None
        process.send_signal(self.stop_signal)
        deadline = time.monotonic() + 10
        try:
            while process.poll() is None and time.monotonic() < deadline:
                gevent.sleep(0.01)
        finally:
            process.kill()
            process.wait()

    def restart(self):
        """Drop every connection and come back on the same ports."""
        self.stop()
        self.start()

    def run(self, *command):
        """Run a set-up command to its end, as the server's user and in its directory."""
        if self._spawn(command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log()}")

    def write(self, name, text):
        path = self.directory / name
        path.write_text(text)
        return path

    def _spawn(self, command):
        identity = {}
        if account := self._account:
            identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        with (self.directory / "output.log").open("wb") as log:
            return subprocess.Popen(
                list(map(str, command)),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **identity,
            )
