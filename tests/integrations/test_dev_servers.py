"""Django's and Flask's own servers, which start a native thread for each request."""

import json

import pytest

from tests.servers.process import free_port
from tests.support import run_python

#: Starts ``serve`` on a thread, makes the requests, and prints what it found.
VISIT = """
import json, os, threading, time, urllib.request
from concurrent.futures import ThreadPoolExecutor
from tests.servers.process import is_listening

def get(_=None):
    with urllib.request.urlopen(f"http://127.0.0.1:{http_port}/", timeout=30) as response:
        return response.read().decode()

def descriptors():
    return len(os.listdir("/dev/fd"))

threading.Thread(target=serve, daemon=True).start()
while not is_listening(int(http_port)):
    time.sleep(0.02)
with ThreadPoolExecutor(4) as visitors:
    sessions = set(visitors.map(get, range(10)))
    before = descriptors()
    sessions |= set(visitors.map(get, range(int(requests))))
print("\\n" + json.dumps([len(sessions), descriptors() - before]), flush=True)
os._exit(0)
"""
RUNSERVER = """
import sys
from tests.integrations.django_site import set_up
name, port, url, sql, http_port, requests = sys.argv[1:]
set_up(name, port, POOL={"max_size": 2})
from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.urls import path
from tests.drivers import run
from tests.integrations.django_site import urls

urls.urlpatterns[:] = [path("", lambda request: HttpResponse(str(run(connection, sql))))]

def serve():
    call_command("runserver", http_port, use_reloader=False)
"""
FLASK = """
import sys, flask, sqlalchemy
from greenpool.integrations.sqlalchemy import GreenPool
name, port, url, sql, http_port, requests = sys.argv[1:]
engine = sqlalchemy.create_engine(url, poolclass=GreenPool, pool_size=2)
app = flask.Flask("app")

@app.get("/")
def view():
    with engine.connect() as connection:
        return str(connection.exec_driver_sql(sql).scalar())

def serve():
    app.run(port=int(http_port))
"""


def visit(server, driver, requests):
    """Return how many sessions served the requests, and how many descriptors they left open."""
    arguments = (driver.name, driver.server.port, driver.url(), driver.session_sql, free_port())
    return json.loads(run_python(server + VISIT, *arguments, requests).splitlines()[-1])


@pytest.mark.parametrize(
    ("server", "driver"),
    [(RUNSERVER, "pymysql"), (FLASK, "psycopg")],
    ids=["runserver", "flask"],
    indirect=["driver"],
)
def test_a_thread_for_each_request_reuses_connections_and_leaks_nothing(server, driver):
    sessions, descriptors = visit(server, driver, 60)
    assert sessions <= 2
    assert descriptors < 30  # a few threads may not have ended yet
