"""What one borrower leaves behind never reaches the next."""

from contextlib import suppress
from functools import partial

import gevent
import pytest
from gevent.event import Event

from greenpool.makers import transaction
from tests.drivers import run
from tests.support import eventually

only = partial(pytest.mark.parametrize, "driver", indirect=True)
either_mode = pytest.mark.parametrize("autocommit", [False, True])


def test_transaction_commits_and_a_plain_loan_does_not(driver, table, make_pool):
    pool = make_pool()
    with pool.connection() as connection:
        run(connection, f"INSERT INTO {table} VALUES (1)")
    with transaction(pool) as connection:
        run(connection, f"INSERT INTO {table} VALUES (2)")
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 2
    assert pool.stats().created == 1


@either_mode
def test_a_kill_between_two_writes_commits_nothing(driver, table, make_pool, autocommit):
    pool = make_pool(lambda: driver.connect(autocommit=autocommit))
    halfway = Event()

    def write_twice():
        with transaction(pool) as connection:
            run(connection, f"INSERT INTO {table} VALUES (1)")
            halfway.set()
            gevent.sleep(60)
            run(connection, f"INSERT INTO {table} VALUES (2)")

    writer = gevent.spawn(write_twice)
    assert halfway.wait(10)
    writer.kill()
    with transaction(pool) as connection:
        run(connection, f"INSERT INTO {table} VALUES (4)")
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 4


def test_a_swallowed_timeout_in_a_query_neither_commits_nor_crosses_replies(
    driver, table, make_pool
):
    pool = make_pool()
    with pytest.raises(driver.module.Error), transaction(pool) as connection:
        run(connection, f"INSERT INTO {table} VALUES (1)")
        with gevent.Timeout(0.02, False):
            run(connection, driver.sleep_sql(2))
    with transaction(pool) as connection:
        assert run(connection, "SELECT 7") == 7
    assert driver.admin(f"SELECT count(*) FROM {table}") == 0


@either_mode
def test_an_sql_error_rolls_back_and_keeps_the_connection(driver, table, make_pool, autocommit):
    pool = make_pool(lambda: driver.connect(autocommit=autocommit))
    with pytest.raises(driver.module.IntegrityError), transaction(pool) as connection:
        run(connection, f"INSERT INTO {table} VALUES (1)")
        run(connection, f"INSERT INTO {table} VALUES (1)")
    with pool.connection() as again:
        assert again is connection
        assert run(again, f"SELECT count(*) FROM {table}") == 0


@only(["psycopg", "psycopg2"])
def test_a_transaction_that_the_server_has_failed_does_not_seem_to_commit(driver, make_pool):
    with (
        pytest.raises(driver.module.InternalError, match="nothing was committed"),
        transaction(make_pool()) as connection,
        suppress(driver.module.DataError),
    ):
        run(connection, "SELECT 1 / 0")


def test_a_transaction_begun_in_sql_is_rolled_back_too(driver, table, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True))
    with pool.connection() as connection:
        run(connection, "BEGIN")
        run(connection, f"INSERT INTO {table} VALUES (1)")
    with pool.connection() as again:
        assert again is connection
        assert run(again, f"SELECT count(*) FROM {table}") == 0


def test_a_reader_leaves_no_old_snapshot_to_the_next(driver, table, make_pool):
    pool = make_pool()
    with pool.connection() as connection:
        assert run(connection, f"SELECT count(*) FROM {table}") == 0
    driver.admin(f"INSERT INTO {table} VALUES (1)")
    with pool.connection() as connection:
        assert run(connection, f"SELECT count(*) FROM {table}") == 1


@either_mode
def test_no_round_trip_is_made_unless_a_transaction_is_open(driver, make_pool, network, autocommit):
    pool = make_pool(lambda: driver.connect(network.port, autocommit=autocommit))
    with pool.connection() as connection:
        run(connection, "SELECT 1")
        if not autocommit:
            connection.commit()
        network.silence()
    with pool.connection() as again:
        assert again is connection


@either_mode
def test_autocommit_is_put_back(driver, table, make_pool, autocommit):
    pool = make_pool(lambda: driver.connect(autocommit=autocommit))
    with pool.connection() as connection:
        driver.set_autocommit(connection, not autocommit)
    with pool.connection() as again:
        assert again is connection
        run(again, f"INSERT INTO {table} VALUES (1)")
    assert driver.admin(f"SELECT count(*) FROM {table}") == autocommit


@either_mode
def test_the_isolation_level_is_put_back(driver, make_pool, autocommit):
    def isolate(connection, level):
        if driver.is_mysql:
            run(connection, f"SET SESSION TRANSACTION ISOLATION LEVEL {level}")
        elif driver.name == "psycopg":
            connection.isolation_level = driver.module.IsolationLevel[level.replace(" ", "_")]
        else:
            connection.isolation_level = level
        return connection

    def level_of(connection):
        sql = "SELECT @@tx_isolation" if driver.is_mysql else "SHOW transaction_isolation"
        return run(connection, sql).upper().replace("-", " ")

    pool = make_pool(lambda: isolate(driver.connect(autocommit=autocommit), "READ UNCOMMITTED"))
    with pool.connection() as connection:
        driver.set_autocommit(connection, False)
        assert level_of(isolate(connection, "SERIALIZABLE")) == "SERIALIZABLE"
    with transaction(pool) as again:
        assert again is connection
        assert level_of(again) == "READ UNCOMMITTED"


def test_the_kind_of_row_is_put_back(driver, make_pool):
    from psycopg.rows import dict_row
    from psycopg2.extras import RealDictCursor
    from pymysql.cursors import DictCursor

    name, value = {
        "psycopg": ("row_factory", dict_row),
        "psycopg2": ("cursor_factory", RealDictCursor),
        "pymysql": ("cursorclass", DictCursor),
    }[driver.name]
    pool = make_pool()
    with pool.connection() as connection:
        setattr(connection, name, value)
    with pool.connection() as again:
        assert again is connection
        assert run(again, "SELECT 7") == 7


@only(["psycopg", "psycopg2"])
def test_what_connect_sets_up_survives_the_first_rollback(driver, make_pool):
    def connect():
        connection = driver.connect()
        run(connection, "SET search_path = elsewhere")
        return connection

    pool = make_pool(connect)
    for _ in range(2):
        with pool.connection() as connection:
            assert run(connection, "SHOW search_path") == "elsewhere"


def test_a_connection_restored_in_mid_query_is_not_lent_again(driver, make_pool):
    def query(connection):
        with pytest.raises(driver.module.Error):
            run(connection, driver.sleep_sql(2))

    pool = make_pool()
    with pool.connection() as connection:
        straggler = gevent.spawn(query, connection)
        gevent.sleep(0)
    with pool.connection() as other:
        assert other is not connection
        assert run(other, "SELECT 7") == 7
    straggler.get(timeout=10)


def test_a_connection_that_its_borrower_closed_is_replaced(make_pool):
    pool = make_pool()
    with pool.connection() as connection:
        connection.close()
    with pool.connection() as connection:
        assert run(connection, "SELECT 7") == 7


def test_a_dropped_token_ends_its_session_without_waiting_for_the_collector(driver, make_pool):
    pool = make_pool()
    token = pool.borrow()
    session = run(token.raw, driver.session_sql)
    del token
    eventually(lambda: not driver.has_session(session))
    assert pool.stats().reclaimed == 1


@only(["pymysql"])
def test_a_half_read_reply_is_not_left_to_the_next_borrower(driver, make_pool):
    def refuse(text):
        raise ValueError(text)

    converters = {**driver.module.converters.conversions, driver.module.FIELD_TYPE.DATE: refuse}
    pool = make_pool(lambda: driver.connect(autocommit=True, conv=converters))
    with pool.connection() as connection, pytest.raises(ValueError):
        run(connection, "SELECT curdate() FROM seq_1_to_3")
    with pool.connection() as connection:
        assert run(connection, "SELECT 7") == 7


@only(["pymysql"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_unfinished_streaming_cursor_retires_its_connection(driver, make_pool):
    pool = make_pool()
    with pool.connection() as connection:
        cursor = connection.cursor(driver.module.cursors.SSCursor)
        cursor.execute("SELECT * FROM seq_1_to_3")
    assert pool.stats().closed == 1
    connection._result.unbuffered_active = False  # or PyMySQL complains when it is collected


@only(["psycopg"])
def test_psycopg_can_copy_pipeline_and_listen(driver, table, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True), read_timeout=5)
    with pool.connection() as connection:
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for n in range(5000):
                copy.write_row([n])
        connection.cursor().executemany(f"DELETE FROM {table} WHERE n = %s", [[1], [2]])
        with connection.cursor().copy(f"COPY {table} TO STDOUT") as copy:
            assert len(list(copy.rows())) == 4998
        connection.execute("LISTEN news")
        assert list(connection.notifies(timeout=0.01)) == []
        gevent.spawn(driver.admin, "NOTIFY news, 'hello'")
        assert [n.payload for n in connection.notifies(stop_after=1)] == ["hello"]
    assert pool.stats().closed == 0
