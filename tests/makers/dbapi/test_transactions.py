"""What one borrower leaves behind never reaches the next."""

from contextlib import closing, suppress
from functools import partial

import gevent
import pytest
from gevent.event import Event

from greenpool import UncommittedWrites
from greenpool.makers import transaction
from greenpool.makers.dbapi import mysql
from tests.drivers import only, run
from tests.support import eventually

either_reset = pytest.mark.parametrize("reset_session", [False, True])
either_mode = pytest.mark.parametrize("autocommit", [False, True])


@either_reset
def test_transaction_commits_and_a_plain_loan_says_that_it_did_not(
    driver, table, make_pool, reset_session
):
    pool = make_pool(reset_session=reset_session)
    with pytest.raises(UncommittedWrites, match=r"transaction\("), pool.connection() as connection:
        run(connection, f"/* a */ -- b\nINSERT INTO {table} VALUES (1) RETURNING n")
    with transaction(pool) as connection:
        run(connection, f"INSERT INTO {table} VALUES (2)")
    with pytest.raises(UncommittedWrites), pool.connection() as connection:
        run(connection, f"/* a comment */ UPDATE {table} SET n = 4")
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 2
    assert pool.stats().created == 1


def take_steps(driver, pool, *steps):
    """In one plain loan, run each statement, or call each of the connection's methods."""
    with pool.connection() as connection:
        for step in steps:
            with suppress(driver.module.IntegrityError):
                run(connection, step) if " " in step else getattr(connection, step)()


@only("pymysql")
@either_reset
def test_a_write_inside_a_mysql_routine_is_not_lost_in_silence(
    driver, table, make_pool, reset_session
):
    insert = f"INSERT INTO {table} VALUES"
    driver.admin(f"{insert} (0)")
    function = "(x integer) RETURNS integer DETERMINISTIC"
    driver.admin(f"CREATE FUNCTION add_{table}{function} BEGIN {insert} (x); RETURN x; END")
    driver.admin(f"CREATE PROCEDURE do_{table}() BEGIN {insert} (1); SELECT 1; END")
    driver.admin(f"CREATE PROCEDURE fail_{table}() BEGIN {insert} (1); {insert} (0); END")
    driver.admin(f"CREATE TABLE log_{table} (n integer PRIMARY KEY) SELECT 0 AS n")
    driver.admin(f"CREATE TABLE uses_{table} (n integer REFERENCES log_{table} (n)) SELECT 0 AS n")
    for event in ("INSERT", "UPDATE", "DELETE"):
        trigger = f"{event}_{table} BEFORE {event} ON log_{table} FOR EACH ROW"
        driver.admin(f"CREATE TRIGGER {trigger} {insert} (1)")
    driver.admin(f"CREATE VIEW see_{table} AS SELECT add_{table}(1)")
    pool = make_pool(reset_session=reset_session)
    borrow_for = partial(take_steps, driver, pool)

    in_function, refused = f"SELECT add_{table}(1)", f"{insert} (0)"
    lock = f"SELECT n FROM {table} FOR UPDATE"
    repeatable = f"add_{table}(10 + UUID_SHORT() % 1000000)"
    for hidden in (
        in_function,
        f"SELECT add_{table}(1) INTO @n",
        f"DO add_{table}(1)",
        f"CALL do_{table}",
        f"SELECT * FROM see_{table} WHERE 'it''s' <> ''",
        f"SELECT add_{table}(1) FROM log_{table} FOR UPDATE NOWAIT",
        f"CALL fail_{table}",
        f"EXECUTE IMMEDIATE '{in_function}'",
        f"BEGIN NOT ATOMIC DO add_{table}(1); END",
        f"VALUES (add_{table}(1))",
        f"SET STATEMENT max_statement_time = 60 FOR CALL do_{table}",
        f"SHOW DATABASES WHERE {repeatable}",
        f"EXPLAIN SELECT * FROM log_{table} WHERE n = {repeatable}",
        f"DELETE IGNORE FROM log_{table}",
        f"UPDATE log_{table} SET n = 2 WHERE n = add_{table}(1)",
        f"DELETE FROM log_{table} WHERE n = add_{table}(1)",
        f"UPDATE log_{table} SET n = n",
        f"INSERT IGNORE INTO log_{table} VALUES (0)",
    ):
        for steps in (
            [hidden],
            [hidden],  # the server reports only what has changed since its last report
            ["begin", hidden],
            [hidden, "rollback", hidden],
            [hidden, "ping", "SELECT 1"],
            [hidden, refused],
            [refused, hidden],
            [hidden, lock],
            [lock, hidden, f"DELETE FROM {table} WHERE n = 9"],
        ):
            with pytest.raises(UncommittedWrites):
                borrow_for(*steps)
        borrow_for(f"SELECT n FROM {table}")
    borrow_for(in_function, "rollback", lock)
    borrow_for(f"SELECT add_{table}(2)", "COMMIT WORK", lock)
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 2
    assert pool.stats().created == 1


@only("pymysql")
@pytest.mark.parametrize("reads", [150, 1100])
def test_a_hidden_write_is_found_however_long_the_transaction(driver, table, make_pool, reads):
    body = f"BEGIN INSERT INTO {table} VALUES (1); RETURN 1; END"
    driver.admin(f"CREATE FUNCTION add_{table}() RETURNS integer DETERMINISTIC {body}")
    pool = make_pool()
    lock, hidden = f"SELECT n FROM {table} FOR UPDATE", f"SELECT add_{table}()"
    others = [f"SELECT {number}" for number in range(reads)]
    for steps in ([lock, hidden, *others], [lock, *others, hidden]):
        with pytest.raises(UncommittedWrites):
            take_steps(driver, pool, *steps)
    take_steps(driver, pool, *others)
    take_steps(driver, pool, lock, *others[:150] * 7)


@only("pymysql")
def test_a_write_that_follows_a_lock_in_one_query_is_not_lost_in_silence(driver, table, make_pool):
    several = driver.module.constants.CLIENT.MULTI_STATEMENTS
    pool = make_pool(lambda: driver.connect(client_flag=several))
    for first in (f"SELECT n FROM {table} FOR UPDATE", f"EXPLAIN DELETE FROM {table}"):
        with pytest.raises(UncommittedWrites):
            take_steps(driver, pool, f"{first}; INSERT {table} VALUES (1) RETURNING n")


@only("pymysql")
@either_reset
def test_a_mysql_loan_with_nothing_to_commit_ends_quietly(driver, table, make_pool, reset_session):
    driver.admin(f"INSERT INTO {table} VALUES (0)")
    latest = f"SELECT max(n) FROM {table}"
    driver.admin(f"CREATE FUNCTION get_{table}() RETURNS integer READS SQL DATA RETURN ({latest})")
    driver.admin(f"CREATE PROCEDURE find_{table}() {latest} INTO @n")
    driver.admin(f"CREATE SEQUENCE next_{table}")
    pool = make_pool(reset_session=reset_session)
    reads = [f"SELECT count(*), get_{table}() FROM {table}", f"{latest} INTO @n", "SHOW TABLES"]
    for statement in (
        f"CALL find_{table}",
        f"SELECT n FROM {table} WHERE n = 9 FOR UPDATE SKIP LOCKED",
        f"SELECT n /* {'long ' * 1000} */ INTO @n FROM {table} for update",
        f"/* tag */ UPDATE {table} SET n = 5 WHERE n = 9",
        f"update `{table}` set n = get_{table}() where n in (select 9) order by n limit 1",
        f"UPDATE IGNORE {table} SET n = length('it\\'s where \\\\') -- set where\n WHERE n = 9",
        f"UPDATE {table} t /* set */ SET t.n = (SELECT 1 WHERE t.n) WHERE n = 9",
        f"SET STATEMENT max_statement_time = 60 FOR DELETE FROM {table} WHERE n = 9",
        f"DELETE /*+ hint */ FROM {table} WHERE n = 9 RETURNING n",
        f"DELETE {table} FROM {table} JOIN (SELECT 9 AS n) other USING (n)",
        f"DELETE FROM {table} USING {table} JOIN (SELECT 9 AS n) other USING (n)",
        f"SELECT n FROM {table} FOR UPDATE WAIT 0.5",
        f"INSERT INTO {table} VALUES (0)",
        f"EXPLAIN UPDATE {table} SET n = 5",
        f"SELECT NEXT VALUE FOR next_{table}",
        f"SELECT NEXTVAL(next_{table})",
    ):
        take_steps(driver, pool, statement)
        take_steps(driver, pool, *reads, statement, *reads)
    for number, end in enumerate(["begin", "COMMIT AND CHAIN", f"ANALYZE TABLE {table}"], 1):
        take_steps(driver, pool, f"INSERT INTO {table} VALUES ({number})", end, *reads)
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 1 + 2 + 3
    for again in ("START TRANSACTION", "BEGIN WORK", "BEGIN ", "COMMIT AND CHAIN"):
        take_steps(driver, pool, "begin", again, "SHOW WARNINGS", f"{latest} FOR UPDATE")
    take_steps(driver, pool, f"LOCK TABLES {table} WRITE", latest)
    assert pool.stats().created == 1


@only("pymysql")
def test_a_server_that_refuses_the_reset_commits_nothing(driver, table, make_pool, monkeypatch):
    monkeypatch.setattr(mysql, "_RESET_CONNECTION", b"\x7f")
    pool = make_pool(lambda: driver.connect(autocommit=True))
    with pytest.raises(UncommittedWrites), pool.connection() as connection:
        connection.autocommit(False)
        run(connection, f"INSERT INTO {table} VALUES (1)")
    with pool.connection() as connection:
        assert run(connection, f"SELECT count(*) FROM {table}") == 0


def test_reads_and_settled_writes_end_a_plain_loan_quietly(driver, table, make_pool):
    pool = make_pool()
    for number, end in enumerate(["commit", "rollback"]):
        with pool.connection() as connection:
            run(connection, f"INSERT INTO {table} VALUES ({number})")
            getattr(connection, end)()
            assert run(connection, f"SELECT count(*) FROM {table}") == 1
    with pytest.raises(KeyError), pool.connection() as connection:
        run(connection, f"INSERT INTO {table} VALUES (7)")
        raise KeyError


@only("psycopg", "psycopg2")
def test_a_commit_that_fails_says_so_and_leaves_a_clean_session(driver, table, make_pool):
    driver.admin(f"ALTER TABLE {table} ADD m integer UNIQUE DEFERRABLE INITIALLY DEFERRED")
    pool = make_pool(lambda: driver.connect(autocommit=True))
    with pytest.raises(driver.module.IntegrityError), transaction(pool) as connection:
        run(connection, "SELECT pg_advisory_lock(1)")
        run(connection, f"INSERT INTO {table} VALUES (1, 1), (2, 1)")
    with pool.connection() as again:
        assert again is connection
        assert run(again, "SELECT pg_advisory_unlock(1)") is False


@only("pymysql")
@either_mode
def test_a_swallowed_deadlock_does_not_commit_the_second_half(driver, table, make_pool, autocommit):
    def error_code(connection, sql):
        with refused() as caught:
            run(connection, sql)
        return caught.value.args[0]

    pool = make_pool(lambda: driver.connect(autocommit=autocommit))
    refused = partial(pytest.raises, driver.module.OperationalError)
    with closing(driver.connect()) as rival:
        run(rival, f"INSERT INTO {table} SELECT seq FROM seq_10_to_50")  # the smaller one loses
        with refused(match="nothing was committed"), transaction(pool) as connection:
            run(connection, f"INSERT INTO {table} VALUES (1)")
            waiting = gevent.spawn(error_code, connection, f"INSERT INTO {table} VALUES (10)")
            eventually(lambda: driver.running(f"INSERT INTO {table} VALUES (10)"))
            run(rival, f"INSERT INTO {table} VALUES (1)")
            assert waiting.get() == 1213
            with refused(match="nothing was committed"):
                run(connection, f"INSERT INTO {table} VALUES (2)")
    with transaction(pool) as connection:
        assert run(connection, f"SELECT count(*) FROM {table}") == 0


@only("pymysql")
def test_a_hidden_write_that_is_tried_again_after_a_deadlock_counts(driver, table, make_pool):
    driver.admin(f"CREATE PROCEDURE add_{table}(x integer) INSERT INTO {table} VALUES (x)")

    def lose(connection):
        with pytest.raises(driver.module.OperationalError, match="Deadlock"):
            run(connection, f"CALL add_{table}(10)")

    with (
        closing(driver.connect()) as rival,
        pytest.raises(UncommittedWrites),
        make_pool().connection() as connection,
    ):
        run(rival, f"INSERT INTO {table} SELECT seq FROM seq_10_to_50")  # the smaller one loses
        run(connection, f"CALL add_{table}(1)")
        waiting = gevent.spawn(lose, connection)
        eventually(lambda: driver.running(f"INSERT INTO {table} VALUES ("))
        run(rival, f"INSERT INTO {table} VALUES (1)")
        waiting.get()
        rival.rollback()
        run(connection, f"CALL add_{table}(2)")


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


@only("psycopg", "psycopg2")
def test_a_transaction_that_the_server_has_failed_does_not_seem_to_commit(driver, make_pool):
    with (
        pytest.raises(driver.module.InternalError, match="nothing was committed"),
        transaction(make_pool()) as connection,
        suppress(driver.module.DataError),
    ):
        run(connection, "SELECT 1 / 0")


def test_a_transaction_begun_in_sql_is_rolled_back_too(driver, table, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True))
    with pytest.raises(UncommittedWrites), pool.connection() as connection:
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
def test_with_no_reset_only_an_open_transaction_costs_a_round_trip(
    driver, make_pool, network, autocommit
):
    connect = partial(driver.connect, network.port, autocommit=autocommit)
    pool = make_pool(connect, reset_session=False)
    with pool.connection() as connection:
        run(connection, "SELECT 1")
        if not autocommit:
            connection.commit()
        network.silence()
    with pool.connection() as again:
        assert again is connection


@either_mode
@either_reset
def test_autocommit_is_put_back(driver, table, make_pool, autocommit, reset_session):
    pool = make_pool(lambda: driver.connect(autocommit=autocommit), reset_session=reset_session)
    with pool.connection() as connection:
        driver.set_autocommit(connection, not autocommit)
    with pool.connection() as again:
        assert again is connection
        run(again, f"INSERT INTO {table} VALUES (1)")
        again.rollback()
    assert driver.admin(f"SELECT count(*) FROM {table}") == autocommit


@either_mode
@either_reset
def test_the_isolation_level_is_put_back(driver, make_pool, autocommit, reset_session):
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

    pool = make_pool(
        lambda: isolate(driver.connect(autocommit=autocommit), "READ UNCOMMITTED"),
        reset_session=reset_session,
    )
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


@only("psycopg", "psycopg2")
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


@only("pymysql")
def test_a_half_read_reply_is_not_left_to_the_next_borrower(driver, make_pool):
    def refuse(text):
        raise ValueError(text)

    converters = {**driver.module.converters.conversions, driver.module.FIELD_TYPE.DATE: refuse}
    pool = make_pool(lambda: driver.connect(autocommit=True, conv=converters))
    with pool.connection() as connection, pytest.raises(ValueError):
        run(connection, "SELECT curdate() FROM seq_1_to_3")
    with pool.connection() as connection:
        assert run(connection, "SELECT 7") == 7


@only("pymysql")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_unfinished_streaming_cursor_retires_its_connection(driver, make_pool):
    pool = make_pool()
    with pool.connection() as connection:
        cursor = connection.cursor(driver.module.cursors.SSCursor)
        cursor.execute("SELECT * FROM seq_1_to_3")
    eventually(lambda: pool.stats().closed == 1)
    connection._result.unbuffered_active = False  # or PyMySQL complains when it is collected


@only("psycopg")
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
