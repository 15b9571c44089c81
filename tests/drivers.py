"""One way to talk to a database server, whichever driver is under test."""

from contextlib import closing, contextmanager, suppress
from importlib import import_module

import pytest

DRIVERS = ("psycopg", "psycopg2", "pymysql")


def only(*names):
    """Run a test with just these drivers."""
    return pytest.mark.parametrize("driver", names, indirect=True)


def run(connection, sql):
    """Execute ``sql``, and return the first column of its first row, if it has one."""
    cursor = connection.cursor()
    cursor.execute(sql)
    row = cursor.fetchone() if cursor.description else None
    cursor.close()
    return row[0] if row else None


def patiently(function, *args):
    """Wait for a pool with short timeouts to serve: to set a test up, or after an outage."""
    for _ in range(19):
        with suppress(Exception):
            return function(*args)
    return function(*args)


class Driver:
    """A driver and its server."""

    def __init__(self, name, server):
        self.name = name
        self.server = server
        self.module = import_module(name)
        self.is_mysql = name == "pymysql"
        self.session_sql = "SELECT connection_id()" if self.is_mysql else "SELECT pg_backend_pid()"

    def connect(self, port=None, *, host="127.0.0.1", autocommit=False, **options):
        """Connect without TLS, unless ``options`` ask for it."""
        options = {"host": host, "port": port or self.server.port, "user": "app", **options}
        if self.is_mysql:
            options.setdefault("ssl_disabled", "ssl_ca" not in options)
            return self.module.connect(database="app", autocommit=autocommit, **options)
        connection = self.module.connect(**{"dbname": "app", "sslmode": "disable", **options})
        connection.autocommit = autocommit
        return connection

    def url(self, port=None):
        """For SQLAlchemy."""
        place = f"app@127.0.0.1:{port or self.server.port}/app"
        if self.is_mysql:
            return f"mysql+pymysql://{place}?ssl_disabled=true"
        return f"postgresql+{self.name}://{place}?sslmode=disable"

    def tls_options(self, certs):
        if self.is_mysql:
            return {"ssl_ca": certs.ca, "ssl_verify_cert": True, "ssl_verify_identity": True}
        return {"sslrootcert": certs.ca, "sslmode": "verify-full"}

    def sleep_sql(self, seconds):
        return f"SELECT {'sleep' if self.is_mysql else 'pg_sleep'}({seconds})"

    def set_autocommit(self, connection, value):
        if self.is_mysql:
            connection.autocommit(value)
        else:
            connection.autocommit = value

    def admin(self, sql):
        """Run ``sql`` on a connection of its own, which no pool has seen."""
        connection = self.connect(autocommit=True)
        try:
            return run(connection, sql)
        finally:
            connection.close()

    def kill(self, session):
        self.admin(
            f"KILL {session}" if self.is_mysql else f"SELECT pg_terminate_backend({session})"
        )

    def running(self, sql):
        """Count the sessions that are running a statement that starts with ``sql``."""
        if self.is_mysql:
            source = "information_schema.processlist WHERE info"
        else:
            source = "pg_stat_activity WHERE state = 'active' AND query"
        return self.admin(f"SELECT count(*) FROM {source} LIKE '{sql}%'")

    @contextmanager
    def locking(self, table):
        """Keep everybody else from writing to ``table``."""
        with closing(self.connect()) as holder:
            run(holder, f"LOCK TABLE {table} {'READ' if self.is_mysql else 'IN SHARE MODE'}")
            yield

    def has_session(self, session):
        if self.is_mysql:
            return self.admin(f"SELECT 1 FROM information_schema.processlist WHERE id = {session}")
        return self.admin(f"SELECT 1 FROM pg_stat_activity WHERE pid = {session}")
