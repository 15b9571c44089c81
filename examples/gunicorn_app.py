"""A Flask app whose pools are made once, at import, and serve every gunicorn worker.

    UPSTREAM=http://127.0.0.1:9000 PROMETHEUS_MULTIPROC_DIR=$(mktemp -d) \\
        gunicorn --worker-class gevent --workers 2 --chdir examples gunicorn_app:app

``/new/PATH`` fetches ``PATH`` from the upstream with greenpool's client, which retries, traces,
and logs in at the upstream's ``/token``. ``/legacy/PATH`` fetches it with requests, and
``/metrics`` adds up all the workers. ``--preload`` needs no hooks: each worker starts with empty
pools of its own. Spans go wherever the OpenTelemetry SDK is set up to send them, if it is.

It needs gunicorn, Flask, and the ``requests``, ``prometheus`` and ``opentelemetry`` extras.
``test_gunicorn_app.py`` tests it with no upstream.
"""

import os
from collections.abc import Callable
from urllib.parse import quote

import requests
from flask import Flask
from flask.typing import ResponseReturnValue
from gevent.lock import BoundedSemaphore

import greenpool
from greenpool.http import Client, Request, RequestError, Response, Send
from greenpool.integrations.opentelemetry import Tracing
from greenpool.integrations.prometheus import PoolMetrics

UPSTREAM = os.environ.get("UPSTREAM", "http://127.0.0.1:9000")
LOGIN = (os.environ.get("CLIENT_ID", "example"), os.environ.get("CLIENT_SECRET", ""))
MAX_SIZE = 4  # for each pool, in each worker


class Bearer:
    """Sends a token. However many calls find it expired at once, one of them fetches the next."""

    def __init__(self, fetch_token: Callable[[], str]) -> None:
        self._fetch_token = fetch_token
        self._token = ""
        self._lock = BoundedSemaphore()

    def __call__(self, request: Request, send: Send) -> Response:
        token = self._token or self._replace("", request)
        request.headers["Authorization"] = f"Bearer {token}"
        response = send(request)
        if response.status_code == 401 and not request.foreign and request.rewind():
            request.headers["Authorization"] = f"Bearer {self._replace(token, request)}"
            response = send(request)
        return response

    def _replace(self, stale: str, request: Request) -> str:
        with request.time_limit(), self._lock:
            if self._token == stale:  # or another call has replaced it already
                self._token = self._fetch_token()
            return self._token


def fetch_token() -> str:
    response = login.post("/token", {"grant_type": "client_credentials"})
    response.raise_for_status()
    return str(response.json()["access_token"])


metrics = PoolMetrics()
login = Client(UPSTREAM, auth=LOGIN, timeout=10, middleware=[Tracing()])
client = Client(
    UPSTREAM,
    retries=2,
    middleware=[Bearer(fetch_token), Tracing()],  # in this order, each request has its own span
    max_size=MAX_SIZE,
    name="new",
    listener=metrics,
)

greenpool.patch_urllib3(max_size=MAX_SIZE, name="legacy", listener=metrics)
session = requests.Session()

app = Flask(__name__)


@app.get("/new/<path:path>")
def new(path: str) -> ResponseReturnValue:
    return relay(client.get(f"/{quote(path)}", headers=identity(), timeout=30))


@app.get("/legacy/<path:path>")
def legacy(path: str) -> ResponseReturnValue:
    return relay(session.get(f"{UPSTREAM}/{quote(path)}", headers=identity(), timeout=30))


@app.get("/metrics")
def scrape() -> ResponseReturnValue:
    return metrics.wsgi_app


@app.errorhandler(RequestError)
@app.errorhandler(requests.RequestException)
def upstream_failed(error: Exception) -> ResponseReturnValue:
    app.logger.warning("the upstream failed: %s", error)
    return "The upstream is not answering.\n", 502


def identity() -> dict[str, str]:
    return {"X-Worker": str(os.getpid())}


def relay(response: Response | requests.Response) -> ResponseReturnValue:
    kind = response.headers.get("Content-Type", "application/octet-stream")
    return response.content, response.status_code, {"Content-Type": kind}
