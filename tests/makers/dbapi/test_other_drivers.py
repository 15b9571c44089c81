"""Any other PEP 249 driver, and mistakes in using the maker."""

import sqlite3
from functools import partial

import gevent
import pytest

from greenpool import ConnectError, ConnectionPool, UncommittedWrites, URIPool
from greenpool.makers import DBAPIMaker, SocketMaker, transaction
from greenpool.makers.dbapi import set_read_timeout
from tests.drivers import run
from tests.support import run_python


class Wrapper:
    """Acts like a connection, as one from a tracing library does, but may hide some names."""

    def __init__(self, real, hidden=()):
        vars(self).update(_real=real, _hidden=hidden)

    def __getattr__(self, name):
        if name in self._hidden:
            raise AttributeError(name)
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)


MODES = {
    "implicit": sqlite3.connect,
    "no isolation level": partial(sqlite3.connect, isolation_level=None),
    "autocommit": partial(sqlite3.connect, autocommit=True),
    "wrapped": lambda path: Wrapper(sqlite3.connect(path, isolation_level=None)),
}


@pytest.fixture(params=MODES)
def pool(request, tmp_path):
    maker = DBAPIMaker(partial(MODES[request.param], tmp_path / "db"), reset_session=False)
    with URIPool("sqlite", maker, max_size=1) as pool:
        with transaction(pool) as connection:
            run(connection, "CREATE TABLE numbers (n integer PRIMARY KEY)")
        yield pool


def test_a_transaction_is_all_or_nothing(pool):
    with pytest.raises(sqlite3.IntegrityError), transaction(pool) as connection:
        run(connection, "INSERT INTO numbers VALUES (1)")
        run(connection, "INSERT INTO numbers VALUES (1)")
    with transaction(pool) as connection:
        run(connection, "INSERT INTO numbers VALUES (2)")
    assert pool.stats().created == 1
    pool.retire_all()
    with pool.connection() as connection:
        assert run(connection, "SELECT sum(n) FROM numbers") == 2


def test_a_transaction_is_begun_on_an_unknown_driver_that_autocommits(tmp_path):
    def connect():
        return Wrapper(sqlite3.connect(tmp_path / "db", isolation_level=None), ["total_changes"])

    with URIPool("other", DBAPIMaker(connect, reset_session=False)) as pool:
        with pytest.raises(LookupError), transaction(pool) as connection:
            run(connection, "CREATE TABLE numbers (n)")
            raise LookupError
        with pool.connection() as connection:
            assert run(connection, "SELECT count(*) FROM sqlite_master") == 0


def test_a_write_that_is_left_uncommitted_is_reported(pool):
    with pytest.raises(UncommittedWrites), pool.connection() as connection:
        run(connection, "BEGIN")
        run(connection, "INSERT INTO numbers VALUES (1)")
    with pool.connection() as connection:
        run(connection, "INSERT INTO numbers VALUES (2)")
        connection.commit()
        run(connection, "DELETE FROM numbers WHERE n = 9")
        with pytest.raises(sqlite3.IntegrityError):
            run(connection, "INSERT INTO numbers VALUES (2)")
    with pool.connection() as connection:
        assert run(connection, "SELECT sum(n) FROM numbers") == 2
    assert pool.stats().created == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("isolation_level", "EXCLUSIVE"), ("row_factory", sqlite3.Row), ("text_factory", bytes)],
)
def test_the_drivers_settings_are_put_back(pool, name, value):
    with pool.connection() as connection:
        before = getattr(connection, name)
        setattr(connection, name, value)
    with pool.connection() as connection:
        assert getattr(connection, name) == before


@pytest.mark.parametrize("hidden", [(), ("total_changes",)], ids=["sqlite3", "unknown"])
@pytest.mark.parametrize("reset_session", [True, False])
def test_a_session_is_passed_on_only_on_request(tmp_path, reset_session, hidden, caplog):
    def connect():
        return Wrapper(sqlite3.connect(tmp_path / "db"), hidden)

    with URIPool("other", DBAPIMaker(connect, reset_session=reset_session), max_size=1) as pool:
        with transaction(pool) as connection:
            run(connection, "CREATE TEMP TABLE secret (n)")
        with pool.connection() as connection:
            assert run(connection, "SELECT count(*) FROM temp.sqlite_master") == (not reset_session)
        gevent.idle()
    assert caplog.text.count("set reset_session=False") == reset_session


def test_a_session_is_not_passed_on_after_uncommitted_writes_either(tmp_path):
    with URIPool("other", DBAPIMaker(partial(sqlite3.connect, tmp_path / "db"))) as pool:
        with pytest.raises(UncommittedWrites), pool.connection() as connection:
            run(connection, "CREATE TEMP TABLE secret (n)")
            run(connection, "INSERT INTO secret VALUES (1)")
        with pool.connection() as connection:
            assert run(connection, "SELECT count(*) FROM temp.sqlite_master") == 0


def test_a_database_that_a_borrower_attaches_in_memory_is_not_passed_on(tmp_path):
    with URIPool("other", DBAPIMaker(partial(sqlite3.connect, tmp_path / "db"))) as pool:
        with pool.connection() as connection:
            run(connection, "ATTACH ':memory:' AS own")
        with pool.connection() as connection:
            assert run(connection, "SELECT 1 FROM pragma_database_list WHERE name = 'own'") is None


@pytest.mark.parametrize("kind", ["main", "attached", "no pragmas"])
def test_a_database_in_memory_is_not_lost_between_loans(tmp_path, kind):
    def connect():
        connection = sqlite3.connect(tmp_path / "db" if kind == "attached" else ":memory:")
        connection.execute("ATTACH ':memory:' AS more")
        if kind == "no pragmas":
            connection.set_authorizer(lambda action, *_: int(action == sqlite3.SQLITE_PRAGMA))
        return connection

    with URIPool("memory", DBAPIMaker(connect), max_size=1) as pool:
        with transaction(pool) as connection:
            run(connection, "CREATE TABLE more.numbers AS SELECT 7 AS n")
        with pool.connection() as connection:
            assert run(connection, "SELECT n FROM more.numbers") == 7


def test_a_connection_that_cannot_roll_back_is_replaced(pool):
    with pool.connection() as connection:
        connection.close()
    with pool.connection() as connection:
        assert run(connection, "SELECT 7") == 7


def test_a_read_timeout_that_cannot_be_enforced_is_refused(pool):
    with pool.connection() as connection, pytest.raises(TypeError, match="PyMySQL, psycopg"):
        set_read_timeout(connection, 5)


def test_a_child_that_exits_does_not_undo_its_parents_transaction(tmp_path):
    source = """
        import os, sqlite3, sys
        from greenpool import URIPool
        from greenpool.makers import DBAPIMaker

        pool = URIPool("sqlite", DBAPIMaker(lambda: sqlite3.connect(sys.argv[1])))
        token = pool.borrow()
        token.raw.execute("CREATE TABLE numbers (n)")
        token.raw.execute("INSERT INTO numbers VALUES (7)")
        if not os.fork():
            pool.restore(token)
            del token, pool
            sys.exit(0)
        os.wait()
        token.raw.commit()
        print(sqlite3.connect(sys.argv[1]).execute("SELECT n FROM numbers").fetchall())
    """
    assert run_python(source, tmp_path / "db") == "[(7,)]\n"


def test_the_maker_wants_a_function_and_a_usable_timeout():
    for wrong in ("postgresql://app:secret@db/app", sqlite3.connect(":memory:")):
        with pytest.raises(TypeError, match="must be a function") as caught:
            DBAPIMaker(wrong)
        assert "secret" not in str(caught.value)
    with pytest.raises(ValueError, match="read_timeout"):
        DBAPIMaker(sqlite3.connect, read_timeout=0)


def test_connect_must_return_a_new_connection():
    with pytest.raises(ConnectError, match="NoneType, not a PEP 249 connection"):
        URIPool("sqlite", DBAPIMaker(lambda: None)).borrow()
    only = sqlite3.connect(":memory:")
    maker = DBAPIMaker(lambda: only)
    with URIPool("one", maker).borrow(), pytest.raises(ConnectError, match="pooled already"):
        URIPool("two", maker).borrow()


def test_a_url_in_the_wrong_place_is_not_repeated():
    url = "postgresql://app:secret@db/app"
    with pytest.raises(TypeError, match=r"not a str$"), transaction(url):
        pass
    with pytest.raises(TypeError, match=r"not a str$"):
        set_read_timeout(url, 1)


def test_transaction_says_what_kind_of_pool_it_needs(redis):
    with pytest.raises(TypeError, match="pool_for"), transaction(ConnectionPool(SocketMaker())):
        pass
    with (
        URIPool(redis.uri, SocketMaker()) as sockets,
        pytest.raises(TypeError, match="DBAPIMaker"),
        transaction(sockets),
    ):
        pass
