"""PostgreSQL, with optional TLS."""

import shutil
import signal
from pathlib import Path

from tests.servers.process import Server, find_program


class Postgres(Server):
    """Has the database ``app``, and the superuser ``app``, who needs no password.

    With ``certs`` it also speaks TLS. Its Unix socket is in ``directory``.
    """

    stop_signal = signal.SIGINT  # The fast shutdown: it does not wait for clients.

    def __init__(self, certs=None):
        super().__init__(user="nobody")
        self._certs = certs

    @property
    def url(self):
        return f"postgresql://app@{self.host}:{self.port}/app"

    def prepare(self):
        self.run(
            *(_program("initdb"), "--pgdata=data", "--username=app", "--auth=trust"),
            *("--encoding=UTF8", "--no-locale", "--no-sync"),
        )
        create = 'echo "CREATE DATABASE app" | "$0" --single -F -D data postgres'
        self.run("sh", "-c", create, _program("postgres"))
        if self._certs:
            # The server accepts only a key that its own user alone can read.
            owner = self.directory.stat()
            for source, name in zip(self._certs.server, ("server.crt", "server.key"), strict=True):
                copy = Path(shutil.copy(source, self.directory / "data" / name))
                copy.chmod(0o600)
                shutil.chown(copy, owner.st_uid)

    def command(self):
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": self.directory,
            "ssl": "on" if self._certs else "off",
            "fsync": "off",
            "shared_buffers": "16MB",
        }
        return [_program("postgres"), "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]

    def is_ready(self):
        return "ready to accept connections" in self.log()


def _program(name):
    return find_program(name, "postgresql", sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1])
