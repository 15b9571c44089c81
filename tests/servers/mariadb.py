"""MariaDB, with optional TLS."""

import getpass

from tests.servers.process import Server, find_program

SET_UP = """
CREATE DATABASE IF NOT EXISTS app;
CREATE USER IF NOT EXISTS app;
GRANT ALL ON *.* TO app;
CREATE USER IF NOT EXISTS plain;
GRANT ALL ON app.* TO plain;
"""


class MariaDB(Server):
    """Has the database ``app``, and the user ``app``, who may do anything and needs no password.

    The user ``plain`` has rights only on that database.
    With ``certs`` it also speaks TLS. Its Unix socket is ``unix_path``.
    """

    def __init__(self, certs=None):
        super().__init__()
        self._certs = certs

    def prepare(self):
        self.unix_path = str(self.directory / "mariadb.sock")
        self._options = [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            f"--tmpdir={self.directory}",
            f"--user={getpass.getuser()}",  # It runs as root only if told to.
            "--skip-name-resolve",
            "--innodb-log-file-size=8M",
            "--innodb-buffer-pool-size=16M",
            "--innodb-flush-log-at-trx-commit=0",
            "--debug-no-sync",
        ]
        installer = find_program("mariadb-install-db", "mariadb-server")
        self.run(installer, *self._options, "--skip-test-db")

    def command(self):
        command = [
            find_program("mariadbd", "mariadb-server"),
            *self._options,
            f"--bind-address={self.host}",
            f"--port={self.port}",
            f"--socket={self.unix_path}",
            f"--init-file={self.write('set-up.sql', SET_UP)}",
            "--character-set-server=utf8mb4",
            "--max-connect-errors=1000000",  # Tests abandon many greetings.
        ]
        if self._certs:
            cert, key = self._certs.server
            command += [f"--ssl-cert={cert}", f"--ssl-key={key}"]
        return command

    def is_ready(self):
        return "ready for connections" in self.log()
