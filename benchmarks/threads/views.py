"""What each request does under both development servers. Nothing is monkey-patched."""

import json
import os

import requests
from sqlalchemy import create_engine

from greenpool.http import Client
from greenpool.integrations.requests import Adapter
from greenpool.integrations.sqlalchemy import GreenPool

MAX_SIZE = 4

engine = create_engine(os.environ["DATABASE_URL"], poolclass=GreenPool, pool_size=MAX_SIZE)
client = Client(max_size=MAX_SIZE)
session = requests.Session()
session.mount("http://", adapter := Adapter(max_size=MAX_SIZE))


def view():
    with engine.connect() as connection:
        backend = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
    for http in client, session:
        http.get(os.environ["UPSTREAM_URL"], timeout=10).raise_for_status()
    return json.dumps([backend, client.pool.stats().created, adapter.stats().created])
