"""Many writers, each cut short at a random moment."""

import random
from contextlib import suppress

import gevent

from greenpool.makers import transaction
from tests.drivers import run
from tests.support import eventually


def test_interrupted_writers_leave_whole_transactions_and_no_crossed_reply(
    driver, table, make_pool
):
    pool = make_pool(max_size=3)
    rng = random.Random(1)
    committed = set()

    def write_pair(n):
        with transaction(pool) as connection:
            run(connection, f"INSERT INTO {table} VALUES ({n})")
            assert run(connection, f"SELECT {n}") == n
            run(connection, f"INSERT INTO {table} VALUES ({-n})")
        committed.add(n)

    def write_many(first):
        for n in range(first, first + 25):
            with suppress(gevent.Timeout), gevent.Timeout(rng.uniform(0.001, 0.01)):
                write_pair(n)
        write_pair(first + 25)

    gevent.joinall([gevent.spawn(write_many, n) for n in range(100, 700, 100)], raise_error=True)
    eventually(lambda: pool.stats().borrowed == 0)
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 0
    listed = ", ".join(map(str, committed))
    assert driver.admin(f"SELECT count(*) FROM {table} WHERE n IN ({listed})") == len(committed)
