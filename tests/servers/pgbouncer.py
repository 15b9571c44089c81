"""PgBouncer, in transaction mode."""

from tests.servers.process import Server, find_program


class PgBouncer(Server):
    """Stands in front of ``postgres``, with the same database and user."""

    POOL_SIZE = 4

    def __init__(self, postgres):
        super().__init__(user="nobody")
        self._postgres = postgres

    def command(self):
        users = self.write("users.txt", '"app" ""\n')
        settings = f"""
[databases]
app = host={self._postgres.host} port={self._postgres.port}
[pgbouncer]
listen_addr = {self.host}
listen_port = {self.port}
unix_socket_dir =
auth_type = trust
auth_file = {users}
pool_mode = transaction
default_pool_size = {self.POOL_SIZE}
"""
        return [find_program("pgbouncer", "pgbouncer"), self.write("pgbouncer.ini", settings)]
