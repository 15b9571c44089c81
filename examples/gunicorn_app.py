"""A Flask app whose pools are made once, at import, and serve every gunicorn worker.

    UPSTREAM=http://127.0.0.1:9000 PROMETHEUS_MULTIPROC_DIR=$(mktemp -d) \\
        gunicorn --worker-class gevent --workers 2 --chdir examples gunicorn_app:app

``/new/PATH`` fetches ``PATH`` from the upstream with greenpool's client, ``/legacy/PATH`` does the
same with requests, and ``/metrics`` adds up all the workers. ``--preload`` needs no hooks: each
worker starts with empty pools of its own.

It needs gunicorn, Flask, and the ``requests`` and ``prometheus`` extras.
"""

import os
from urllib.parse import quote

import requests
from flask import Flask

import greenpool
from greenpool.http import Client, RequestError
from greenpool.integrations.prometheus import PoolMetrics

UPSTREAM = os.environ.get("UPSTREAM", "http://127.0.0.1:9000")
MAX_SIZE = 4  # for each pool, in each worker

metrics = PoolMetrics()
client = Client(UPSTREAM, max_size=MAX_SIZE, name="new", listener=metrics)

greenpool.patch_urllib3(max_size=MAX_SIZE, name="legacy", listener=metrics)
session = requests.Session()

app = Flask(__name__)


@app.get("/new/<path:path>")
def new(path):
    response = client.get(f"/{quote(path)}", headers=identity(), timeout=30)
    return relay(response)


@app.get("/legacy/<path:path>")
def legacy(path):
    response = session.get(f"{UPSTREAM}/{quote(path)}", headers=identity(), timeout=30)
    return relay(response)


@app.get("/metrics")
def scrape():
    return metrics.wsgi_app


@app.errorhandler(RequestError)
@app.errorhandler(requests.RequestException)
def upstream_failed(error):
    app.logger.warning("the upstream failed: %s", error)
    return "The upstream is not answering.\n", 502


def identity():
    return {"X-Worker": str(os.getpid())}


def relay(response):
    kind = response.headers.get("Content-Type", "application/octet-stream")
    return response.content, response.status_code, {"Content-Type": kind}
