"""Run by Django's own test runner, monkey-patched, once for each driver."""

import os
import threading
from contextlib import contextmanager, suppress
from unittest import skipUnless

import gevent
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.db import Error, IntegrityError, OperationalError, connection, connections, transaction
from django.test import RequestFactory, TestCase, TransactionTestCase, override_settings
from gevent.event import Event

from greenpool.testing import FaultProxy
from tests.drivers import patiently, run
from tests.integrations.django_site.models import Note
from tests.support import eventually

IS_MYSQL = connection.vendor == "mysql"
if IS_MYSQL:
    SLEEP, SESSION, KILL = "SELECT sleep(5)", "SELECT connection_id()", "KILL %s"
    SLEEPERS = "SELECT id FROM information_schema.processlist WHERE info = %s"
else:
    SLEEP, SESSION = "SELECT pg_sleep(5)", "SELECT pg_backend_pid()"
    KILL = "SELECT pg_terminate_backend(%s)"
    SLEEPERS = "SELECT pid FROM pg_stat_activity WHERE query = %s AND datname = current_database()"


def request():
    response = WSGIHandler()(RequestFactory().get("/").environ, lambda *args: None)
    response.close()
    return response.content


@contextmanager
def wrapper_with(**settings):
    wrapper = type(connections["default"])({**connection.settings_dict, **settings}, "other")
    try:
        yield wrapper
    finally:
        wrapper.close()


@contextmanager
def behind_a_proxy(**pool):
    with (
        FaultProxy("127.0.0.1", int(connection.settings_dict["PORT"])) as proxy,
        wrapper_with(PORT=proxy.port, POOL=pool) as wrapper,
    ):
        yield proxy, wrapper
        wrapper.close_pool()


class InsideATransaction(TestCase):
    def test_values_come_back_as_they_were_saved(self):
        saved = Note.objects.create(text="żółć", attachment=b"\x00\xff", tags=[{"a": 1}])
        note = Note.objects.get()
        assert (note.text, bytes(note.attachment)) == ("żółć", b"\x00\xff")
        assert (note.tags, note.written) == ([{"a": 1}], saved.written)
        assert self.client.get("/").content == b"1"


class Pooling(TransactionTestCase):
    databases = "__all__"

    def setUp(self):
        connection.close()
        self.pool = connection.uri_pool

    def tearDown(self):
        """An abandoned query holds its locks until it ends, which would delay the flush."""
        with connection.cursor() as cursor:
            cursor.execute(SLEEPERS, [SLEEP])
            for (session,) in cursor.fetchall():
                with suppress(OperationalError):  # it has just ended
                    cursor.execute(KILL, [session])

    def test_a_connection_comes_back_at_the_end_of_a_request(self):
        created = self.pool.stats().created
        for _ in range(3):
            assert request() == b"0"
            assert self.pool.stats().borrowed == 0
        assert self.pool.stats().created <= created + 1

    def test_many_requests_share_a_few_connections(self):
        assert {g.get() for g in [gevent.spawn(request) for _ in range(50)]} == {b"0"}
        assert self.pool.stats().size <= 3

    def test_connections_come_back_when_their_greenlets_and_threads_end(self):
        before = self.pool.stats()
        ended = [gevent.spawn(Note.objects.create, text=f"greenlet {n}") for n in range(20)]
        threads = [threading.Thread(target=Note.objects.count) for _ in range(5)]
        for thread in threads:
            thread.start()
        for worker in (*ended, *threads):
            worker.join()
        eventually(lambda: self.pool.stats().borrowed == 0)
        after = self.pool.stats()
        assert (after.reclaimed, after.closed) == (before.reclaimed, before.closed)
        assert Note.objects.count() == 20

    def test_a_kill_inside_atomic_commits_nothing(self):
        for wait in (lambda: gevent.sleep(60), lambda: run(connection, SLEEP)):
            halfway = Event()

            @transaction.atomic
            def write(wait=wait, halfway=halfway):
                Note.objects.create(text="half")
                halfway.set()
                wait()

            writer = gevent.spawn(write)
            assert halfway.wait(10)
            writer.kill()
            assert isinstance(writer.get(), gevent.GreenletExit)
            eventually(lambda: self.pool.stats().borrowed == 0)
        assert not Note.objects.exists()

    def test_a_timeout_in_a_query_reaches_the_caller_and_the_next_query_works(self):
        for block in (transaction.atomic, contextmanager(lambda: (yield))):
            connection.ensure_connection()
            with self.assertRaises(gevent.Timeout), block(), gevent.Timeout(0.02):
                run(connection, SLEEP)
            assert Note.objects.count() == 0

    def test_connections_come_back_from_raw_greenlets_too(self):
        counts = []
        for _ in range(4):
            gevent.spawn_raw(lambda: counts.append(Note.objects.count()))
        eventually(lambda: len(counts) == 4 and self.pool.stats().borrowed == 0)

    def test_a_transaction_that_lost_its_connection_does_not_go_on_with_another(self):
        def write_twice(text):
            Note.objects.create(text=text)
            with gevent.Timeout(0.02, False):
                run(connection, SLEEP)
            with self.assertRaises(Error):
                Note.objects.create(text="second")

        transaction.atomic(write_twice)("atomic")
        transaction.set_autocommit(False)
        write_twice("manual")
        with self.assertRaises(Error):
            transaction.commit()
        transaction.set_autocommit(True)
        assert not Note.objects.exists()

    def test_a_failed_atomic_block_does_not_borrow_on_its_way_out(self):
        with self.assertRaises(gevent.Timeout), transaction.atomic(), gevent.Timeout(0.02):
            run(connection, SLEEP)
        assert self.pool.stats().borrowed == 0

    def test_get_new_connection_gives_one_that_is_not_the_pools(self):
        connection.ensure_connection()
        before = self.pool.stats().borrows
        own = connection.get_new_connection(connection.get_connection_params())
        assert own is not connection.connection
        own.close()
        assert (self.pool.stats().borrows, Note.objects.count()) == (before, 0)

    def test_a_forked_child_borrows_for_itself(self):
        parents = run(connection, SESSION)
        if not (child := os.fork()):
            try:
                os._exit(run(connection, SESSION) == parents)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert run(connection, SESSION) == parents

    def test_savepoints_and_commit_hooks_work(self):
        committed = []
        with transaction.atomic():
            Note.objects.create(text="kept")
            with self.assertRaises(IntegrityError), transaction.atomic():
                Note.objects.create(text="lost")
                Note.objects.create(text="kept")
            transaction.on_commit(lambda: committed.append(True))
        assert committed
        assert [note.text for note in Note.objects.using("replica")] == ["kept"]

    def test_a_connection_closed_inside_atomic_is_not_lent_again(self):
        with transaction.atomic():
            Note.objects.create(text="lost")
            connection.close()
            with self.assertRaises(Error):
                run(connection, "SELECT 1")
        assert not Note.objects.exists()

    def test_manual_transaction_mode_ends_with_the_loan(self):
        transaction.set_autocommit(False)
        Note.objects.create(text="lost")
        connection.close()
        Note.objects.create(text="kept")
        assert [note.text for note in Note.objects.using("replica")] == ["kept"]

    def test_the_isolation_level_in_the_settings_holds_on_every_loan(self):
        options = {"isolation_level": "serializable"}
        if not IS_MYSQL:
            from django.db.backends.postgresql.psycopg_any import IsolationLevel

            options = {"isolation_level": IsolationLevel.SERIALIZABLE}
        sql = "SELECT @@tx_isolation" if IS_MYSQL else "SHOW transaction_isolation"
        with wrapper_with(OPTIONS={**connection.settings_dict["OPTIONS"], **options}) as wrapper:
            for _ in range(2):
                wrapper.set_autocommit(False)
                assert run(wrapper, sql).lower() == "serializable"
                wrapper.close()
            assert wrapper.uri_pool.stats().created == 1

    @skipUnless(not IS_MYSQL, "PostgreSQL only")
    def test_a_server_side_cursor_is_not_left_to_the_next_borrower(self):
        Note.objects.bulk_create([Note(text="a"), Note(text="b")])
        notes = Note.objects.iterator(chunk_size=1)
        next(notes)
        connection.close()
        assert run(connection, "SELECT count(*) FROM pg_cursors WHERE name <> ''") == 0

    @skipUnless(not IS_MYSQL, "PostgreSQL only")
    def test_the_time_zone_follows_the_settings(self):
        with override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"):
            assert run(connection, "SHOW timezone") == "Asia/Tokyo"
            connection.close()
        assert run(connection, "SHOW timezone") == "UTC"

    def test_borrowing_and_restoring_make_no_round_trip(self):
        with behind_a_proxy(read_timeout=10) as (proxy, wrapper):
            run(wrapper, "SELECT 1")
            wrapper.close()
            proxy.silence()
            newcomer = wrapper.copy()
            assert newcomer.get_database_version()
            newcomer.ensure_connection()
            newcomer.close()
            assert wrapper.uri_pool.stats().idle == 1

    def test_silence_is_an_operational_error_and_service_returns(self):
        with behind_a_proxy(read_timeout=0.2, connect_timeout=0.3) as (proxy, wrapper):
            patiently(run, wrapper, "SELECT 1")
            proxy.silence()
            for _ in ("in a query", "in the greeting"):
                with self.assertRaises(OperationalError):
                    run(wrapper, "SELECT 1")
            proxy.heal()
            assert patiently(run, wrapper, "SELECT 7") == 7

    @skipUnless(not IS_MYSQL, "PostgreSQL only")
    def test_the_pool_waits_for_the_driver_to_try_every_host(self):
        options = {**connection.settings_dict["OPTIONS"], "connect_timeout": 3}
        with wrapper_with(HOST="127.0.0.1,localhost", OPTIONS=options) as wrapper:
            assert wrapper.uri_pool._coordinator.options.connect_timeout == 6
            assert run(wrapper, "SELECT 7") == 7
            wrapper.close_pool()

    def test_no_read_timeout_is_set_unless_asked_for(self):
        from greenpool.makers.dbapi import DBAPIConnection

        connection.ensure_connection()
        assert DBAPIConnection.of(connection.connection).read_timeout == float("inf")

    def test_a_bad_setting_is_named(self):
        for settings, complaint in [
            ({"POOL": {"maxsize": 1}}, "did you mean 'max_size'"),
            ({"OPTIONS": {"pool": True}}, "Django's own pool"),
        ]:
            with (
                self.assertRaisesMessage(ImproperlyConfigured, complaint),
                wrapper_with(**settings) as wrapper,
            ):
                wrapper.ensure_connection()
