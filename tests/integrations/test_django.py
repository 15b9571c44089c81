"""The Django backends. Django's settings are global, so each test has its own interpreter."""

import gevent
import pytest

from tests.drivers import DRIVERS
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


@pytest.mark.parametrize("driver", ["psycopg", "pymysql"], indirect=True)
def test_unpatched_commands_and_threads_work_but_greenlets_cannot_share(driver):
    source = """
        import gc, sys, threading
        from tests.integrations.django_site import set_up
        set_up(*sys.argv[1:], NAME="site")
        import gevent
        from django.core.exceptions import ImproperlyConfigured
        from django.core.management import call_command
        from django.db import connection
        from tests.integrations.django_site.models import Note

        def count():
            try:
                return Note.objects.count()
            except ImproperlyConfigured as error:
                return "patch_all" in str(error) and "refused"

        call_command("migrate", verbosity=0)
        print(gevent.spawn(count).get())
        connection.close()
        print(gevent.spawn(count).get(), gevent.spawn(count).get())

        gc.disable()
        for _ in range(5):  # more than the pool's size
            thread = threading.Thread(target=lambda: print(count(), end=""))
            thread.start()
            thread.join()
    """
    driver.admin("CREATE DATABASE site")
    assert run_python(source, driver.name, driver.server.port) == "refused\n0 0\n00000"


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
