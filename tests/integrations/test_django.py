"""The Django backends. Django's settings are global, so each test has its own interpreter."""

import textwrap

import gevent
import pytest

from tests.drivers import DRIVERS, only
from tests.support import run_python


def test_the_site_passes_its_own_tests_under_djangos_runner(postgres, mariadb):
    source = """
        from gevent import monkey; monkey.patch_all()
        import sys
        from tests.integrations.django_site import set_up
        set_up(*sys.argv[1:], TEST={"NAME": f"test_{sys.argv[1]}"})
        from django.core.management import call_command
        sys.stderr = sys.stdout
        call_command("test", "tests.integrations.django_site.cases", interactive=False)
    """
    runs = [
        gevent.spawn(run_python, source, name, (mariadb if name == "pymysql" else postgres).port)
        for name in DRIVERS
    ]
    for run in gevent.joinall(runs):
        output = run.get()
        assert "\nOK" in output and "Ran 0" not in output and "Traceback" not in output, output


@only("psycopg", "pymysql")
def test_unpatched_commands_and_threads_work_but_greenlets_cannot_share(driver):
    source = """
        import gc, sys, threading
        from tests.integrations.django_site import set_up
        set_up(*sys.argv[1:3], NAME="site")
        import gevent
        from django.core.exceptions import ImproperlyConfigured
        from django.core.management import call_command
        from django.db import DatabaseError, connection
        from tests.drivers import run
        from tests.integrations.django_site.models import Note
        from tests.support import eventually

        def count():
            try:
                return Note.objects.count()
            except ImproperlyConfigured as error:
                return "patch_all" in str(error) and "refused"

        call_command("migrate", verbosity=0)
        print(gevent.spawn(count).get())
        connection.close()
        print(gevent.spawn(count).get(), gevent.spawn(count).get())

        def use(wrapper):
            try:
                sessions.append(run(wrapper, sys.argv[3]))
            except DatabaseError:
                sessions.append("refused")

        def in_a_thread(function, *args):
            thread = threading.Thread(target=function, args=args)
            thread.start()
            thread.join()

        sessions, wrapper = [], connection.copy()
        wrapper.inc_thread_sharing()
        for _ in range(2):
            in_a_thread(use, wrapper)
        wrapper.dec_thread_sharing()
        use(wrapper)
        wrapper.close()
        eventually(lambda: not wrapper.uri_pool.stats().borrowed)  # the greenlets' loans end later
        print(len(set(sessions)))
        use(wrapper)
        in_a_thread(use, wrapper)
        wrapper.close()
        print(sessions[-1])

        def count_and_destroy_the_hub():
            print(count(), end="")
            gevent.sleep(0.001)  # a quick query may not have started the hub
            gevent.get_hub().destroy()

        gc.disable()
        for _ in range(5):  # more than the pool's size
            in_a_thread(lambda: print(count(), end=""))
        for _ in range(4):
            in_a_thread(count_and_destroy_the_hub)
        print("", connection.uri_pool.stats().reclaimed)
    """
    driver.admin("CREATE DATABASE site")
    output = run_python(source, driver.name, driver.server.port, driver.session_sql)
    assert output == "refused\n0 0\n1\nrefused\n000000000 0\n"


@only("pymysql")
def test_a_connect_that_is_held_up_holds_up_no_other_thread(driver):
    source = """
        import sys, threading
        from tests.integrations.django_site import set_up
        set_up(*sys.argv[1:3])
        import gevent, gevent.event, pymysql
        from django.db import connection
        from tests.drivers import run

        query, held_up = pymysql.Connection.query, gevent.event.Event()

        def query_or_hang(self, *args):
            if "VERSION()" in args[0] and not held_up.is_set():
                held_up.set()
                gevent.sleep(100)
            return query(self, *args)

        pymysql.Connection.query = query_or_hang
        gevent.spawn(run, connection, "SELECT 1")
        held_up.wait()
        thread = threading.Thread(target=lambda: print(run(connection, "SELECT 2")))
        thread.start()
        thread.join()
    """
    assert run_python(source, driver.name, driver.server.port, timeout=20) == "2\n"


@only("psycopg")
def test_django_tenants_shares_one_pool_and_keeps_tenants_apart(driver):
    source = """
        from gevent import monkey; monkey.patch_all()
        import os, sys
        import django, gevent
        from django.conf import settings
        from django.db import close_old_connections, connection
        from tests.drivers import run

        database = dict(NAME="app", USER="app", HOST="127.0.0.1", PORT=sys.argv[1])
        pool = {"max_size": 2, "release": "transaction"}
        settings.configure(
            INSTALLED_APPS=["django.contrib.contenttypes"],
            ORIGINAL_BACKEND="greenpool.integrations.django.postgresql",
            TENANT_LIMIT_SET_CALLS=True,
            DATABASES={
                "default": {**database, "ENGINE": "django_tenants.postgresql_backend", "POOL": pool}
            },
        )
        django.setup()

        def who():
            return run(connection, "SELECT name FROM who")

        def request(schema):
            connection.set_schema(schema)
            names = who() + who()
            close_old_connections()
            return names

        print(*(job.get() for job in [gevent.spawn(request, schema) for schema in "abbaab"]))
        print(connection.uri_pool.stats().borrows, flush=True)
        connection.set_schema("a")
        who()
        if not os.fork():
            print(who(), flush=True)
            os._exit(0)
        os.wait()
    """
    for name in "ab":
        driver.admin(f"CREATE SCHEMA {name}; CREATE TABLE {name}.who AS SELECT '{name}' AS name")
    assert run_python(source, driver.server.port) == "aa bb bb aa aa bb\n6\na\n"


@only("psycopg")
def test_pytest_django_blocks_unmarked_tests_and_drops_its_postgis_database(driver, tmp_path):
    if not driver.admin("SELECT 1 FROM pg_available_extensions WHERE name = 'postgis'"):
        pytest.skip("PostGIS is not installed (Debian package: postgresql-postgis)")
    (tmp_path / "test_site.py").write_text(
        textwrap.dedent("""
        import pytest
        from django.db import connection

        @pytest.mark.django_db
        def test_geometry():
            from django.contrib.gis.geos import GEOSGeometry, Point

            with connection.cursor() as cursor:
                point = connection.ops.Adapter(Point(1, 2))
                cursor.execute("SELECT ST_Translate(%s, 1, 1)", [point])
                assert GEOSGeometry(cursor.fetchone()[0]).coords == (2, 3)

        @pytest.mark.django_db(transaction=True)
        def test_copies_with_other_options():
            for name in "ab":
                other = connection.copy()
                other.settings_dict["OPTIONS"]["application_name"] = name
                other.ensure_connection()
                other.close()

        def test_blocked(django_db_blocker):
            with django_db_blocker.unblock():
                connection.ensure_connection()
            with pytest.raises(RuntimeError, match="Database access not allowed"):
                connection.cursor()
        """)
    )
    source = """
        import sys, pytest
        from tests.integrations.django_site import set_up
        set_up("psycopg", sys.argv[1], ENGINE="greenpool.integrations.django.postgis")
        options = ["-q", "-Werror::pytest.PytestWarning", "--disable-plugin-autoload"]
        pytest.main([*options, "-ppytest_django.plugin", sys.argv[2]])
    """
    assert "3 passed" in run_python(source, driver.server.port, tmp_path)
    assert not driver.admin("SELECT 1 FROM pg_database WHERE datname = 'test_app'")


@pytest.mark.parametrize(
    ("backend", "modules", "advice"),
    [
        ("mysql", "django=None", "pip install Django"),
        ("mysql", "pymysql=None", "pip install PyMySQL"),
        ("mysql", "MySQLdb=sys", "pymysql.install_as_MySQLdb()"),
        ("postgresql", "psycopg=None, psycopg2=None", "pip install psycopg"),
    ],
)
def test_a_missing_or_blocking_library_says_what_to_do(backend, modules, advice):
    source = f"""
        import sys
        sys.modules.update({modules})
        try:
            import greenpool.integrations.django.{backend}.base
        except Exception as error:
            print(error)
    """
    assert advice in run_python(source)
