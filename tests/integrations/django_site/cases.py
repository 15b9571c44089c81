"""Run by Django's own test runner, monkey-patched, once for each driver."""

import os
import threading
from contextlib import contextmanager
from unittest import mock, skipUnless

import gevent
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.db import Error, IntegrityError, OperationalError, connection, connections, transaction
from django.test import RequestFactory, TestCase, TransactionTestCase, override_settings
from gevent.event import Event

from greenpool.integrations.django import databases
from greenpool.makers.dbapi import monitor, set_read_timeout
from greenpool.testing import FaultProxy
from tests.drivers import patiently, run
from tests.integrations.django_site.models import Note
from tests.integrations.overload import SERVICE, share_of_capacity_served
from tests.support import eventually

monitor.CANCEL_WITHIN = monitor.REACH_WITHIN = 1  # some tests take their server away

IS_MYSQL = connection.vendor == "mysql"
if IS_MYSQL:
    SLEEP, SESSION = "SELECT sleep(5)", "SELECT connection_id()"
    SET, GET = "/* why */ SET @tenant = 'a'", "SELECT cast(coalesce(@tenant, '') AS char)"
else:
    SLEEP, SESSION = "SELECT pg_sleep(5)", "SELECT pg_backend_pid()"
    SET = "SELECT 1; /* why */ set app.tenant = 'a'"
    GET = "SELECT coalesce(current_setting('app.tenant', true), '')"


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
        with behind_a_proxy(read_timeout=10, reset_session=False) as (proxy, wrapper):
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
            patiently(wrapper.ensure_connection)
            set_read_timeout(wrapper.connection, 10)
            assert run(wrapper, "SELECT 7") == 7

    @skipUnless(not IS_MYSQL, "PostgreSQL only")
    def test_the_pool_waits_for_the_driver_to_try_every_host(self):
        options = {**connection.settings_dict["OPTIONS"], "connect_timeout": 3}
        with (
            mock.patch.object(databases, "URIPool", wraps=databases.URIPool) as pool_class,
            wrapper_with(HOST="127.0.0.1,localhost", OPTIONS=options) as wrapper,
        ):
            assert run(wrapper, "SELECT 7") == 7
            assert pool_class.call_args.kwargs["connect_timeout"] == 6
            wrapper.close_pool()

    def test_a_request_starts_with_a_clean_session(self):
        run(connection, SET)
        session = run(connection, SESSION)
        assert run(connection, GET) == "a"
        connection.close()
        assert (run(connection, GET), run(connection, SESSION)) == ("", session)

    def test_changed_settings_close_the_old_pool_and_a_copys_do_not(self):
        with wrapper_with() as wrapper:
            old, other = wrapper.uri_pool, wrapper.copy()
            wrapper.settings_dict["SCHEMA"] = "has no bearing"
            other.settings_dict["OPTIONS"]["connect_timeout"] = 9
            assert other.uri_pool is not old and wrapper.uri_pool is old
            wrapper.settings_dict["USER"] = "rotated"
            assert wrapper.uri_pool is not old
            assert (old.closed, other.uri_pool.closed) == (True, False)
            wrapper.close_pool()

    @skipUnless(IS_MYSQL, "one driver is enough")
    def test_overload_under_gevent_timeouts_costs_only_the_excess(self):
        def call():
            run(connection, f"SELECT sleep({SERVICE})")

        # Serving strictly in order would give next to nothing. The margin is for a busy machine.
        assert share_of_capacity_served(call, 3, OperationalError) > 0.25

    def test_no_read_timeout_is_set_unless_asked_for(self):
        from greenpool.makers.dbapi import DBAPIConnection

        connection.ensure_connection()
        assert DBAPIConnection.of(connection.connection).read_timeout == float("inf")

    def test_a_bad_setting_is_named(self):
        for settings, complaint in [
            ({"POOL": {"maxsize": 1}}, "did you mean 'max_size'"),
            ({"POOL": {"release": "query"}}, "'request' or 'transaction'"),
            ({"POOL": {"reset_session": "no"}}, "True or False"),
            ({"OPTIONS": {"pool": True}}, "Django's own pool"),
        ]:
            with (
                self.assertRaisesMessage(ImproperlyConfigured, complaint),
                wrapper_with(**settings) as wrapper,
            ):
                wrapper.ensure_connection()


class ReleasingAfterEachTransaction(TransactionTestCase):
    def setUp(self):
        connection.close()
        options = {"max_size": 2, "borrow_timeout": 20, "release": "transaction"}
        patch = mock.patch.dict(connection.settings_dict, POOL=options)
        patch.start()
        self.addCleanup(patch.stop)
        self.addCleanup(connection.close)

    def held(self):
        return connection.uri_pool.stats().borrowed

    def test_requests_wait_side_by_side_with_no_connection(self):
        def request(number):
            Note.objects.create(text=str(number))
            arrived.append(number)
            assert everyone_is_here.wait(20)
            return Note.objects.filter(text=str(number)).count()

        arrived, everyone_is_here = [], Event()
        requests = [gevent.spawn(request, number) for number in range(30)]
        eventually(lambda: len(arrived) == 30)
        everyone_is_here.set()
        assert [each.get() for each in requests] == [1] * 30
        assert connection.uri_pool.stats().created <= 2

    def test_no_kind_of_query_keeps_the_connection(self):
        notes = Note.objects.all()
        for query in (
            lambda: Note.objects.get_or_create(text="a"),
            lambda: Note.objects.bulk_create([Note(text="b"), Note(text="c")]),
            lambda: notes.update(tags=["set x"]),
            lambda: list(Note.objects.raw(f"SELECT * FROM {Note._meta.db_table}")),
            *(notes.first, notes.exists, notes.count, notes.delete, transaction.get_autocommit),
        ):
            assert query()
            assert not self.held()
        with self.assertRaises(Error), connection.cursor() as cursor:
            cursor.execute("nonsense")
        assert not self.held()

    def test_a_transaction_keeps_it_and_its_commit_hooks_do_not(self):
        seen = []
        with transaction.atomic():
            for _ in range(2):
                transaction.on_commit(lambda: seen.append((self.held(), Note.objects.count())))
            with transaction.atomic():
                Note.objects.create(text="kept")
            assert self.held()
        with self.assertRaises(IntegrityError), transaction.atomic():
            Note.objects.create(text="lost")
            Note.objects.create(text="kept")
        assert (seen, self.held(), Note.objects.count()) == ([(0, 1)] * 2, 0, 1)

    def test_an_open_cursor_keeps_it(self):
        Note.objects.bulk_create([Note(text="a"), Note(text="b")])
        with connection.cursor():
            Note.objects.count()
            assert self.held()
        assert not self.held()
        assert [Note.objects.count() for _ in Note.objects.iterator(chunk_size=1)] == [2, 2]

    def test_a_change_to_the_session_keeps_it_until_the_request_ends(self):
        run(connection, SET)
        assert (Note.objects.count(), run(connection, GET), self.held()) == (0, "a", 1)
        connection.close_if_unusable_or_obsolete()
        assert (Note.objects.count(), self.held(), run(connection, GET)) == (0, 0, "")

    def test_changes_to_a_session_are_told_from_other_sql(self):
        changes = ["SET ROLE a", " (-- why\nBEGIN", "CALL p()", "CREATE TEMPORARY TABLE t (n int)"]
        others = [
            "UPDATE t\nSET n = 1",
            "SELECT settings FROM t",
            "SELECT 1 /* set */",
            ";/*" * 9999,
        ]
        if IS_MYSQL:
            changes += ["USE b", "/*!40101 SET NAMES utf8 */", "SELECT 1 INTO @n", "LOCK TABLES t"]
        else:
            changes += ["LISTEN a", "SELECT pg_try_advisory_lock(1)", "SELECT 1 INTO TEMP t"]
            others += ["SET LOCAL a.b = 1", "SET CONSTRAINTS ALL IMMEDIATE", "LOCK TABLE t"]
            others += ["SELECT pg_advisory_xact_lock(1)"]
        assert list(filter(connection.session_changes.are_in, changes + others)) == changes
