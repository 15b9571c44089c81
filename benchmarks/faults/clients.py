"""Each HTTP client behind the same two calls. Only the pool's size is set, unless an option is.

``get`` returns a whole body. ``begin`` returns a response whose body is unread, and which
therefore holds a connection.
"""

import ssl
from typing import ClassVar


class Greenpool:
    options: ClassVar = {}

    def __init__(self, url, size, ca, option):
        from greenpool.http import Client

        self._client = Client(url, max_size=size, verify=ca, trust_env=False)

    def get(self, path):
        return self._client.get(path).content

    def begin(self, path):
        return self._client.get(path, stream=True)


def _retry():
    from urllib3 import Retry

    return Retry(10, backoff_factor=0.1)


class Urllib3:
    options: ClassVar = {
        "cap": "block=True",
        "timeout": "timeout=5",
        "backoff": "Retry(10, backoff_factor=0.1)",
    }

    def __init__(self, url, size, ca, option):
        import urllib3

        choices = {
            "cap": {"block": True},
            "timeout": {"timeout": 5},
            "backoff": {"retries": _retry()},
        }
        self._url = url
        self._manager = urllib3.PoolManager(maxsize=size, ca_certs=ca, **choices.get(option, {}))

    def get(self, path):
        return self._manager.request("GET", self._url + path).data

    def begin(self, path):
        return self._manager.request("GET", self._url + path, preload_content=False)


class Requests:
    options: ClassVar = Urllib3.options | {"cap": "pool_block=True"}

    def __init__(self, url, size, ca, option):
        import requests

        self._url = url
        self._timeout = 5 if option == "timeout" else None
        self._session = requests.Session()
        self._session.trust_env, self._session.verify = False, ca
        adapter = requests.adapters.HTTPAdapter(
            pool_maxsize=size,
            pool_block=option == "cap",
            max_retries=_retry() if option == "backoff" else 0,
        )
        self._session.mount(url, adapter)

    def get(self, path):
        return self._session.get(self._url + path, timeout=self._timeout).content

    def begin(self, path):
        return self._session.get(self._url + path, timeout=self._timeout, stream=True)


class Geventhttpclient:
    options: ClassVar = {}

    def __init__(self, url, size, ca, option):
        from geventhttpclient import HTTPClient

        tls = {
            "ssl_context_factory": lambda cafile=None: ssl.create_default_context(cafile=ca),
        }
        self._client = HTTPClient.from_url(
            url, concurrency=size, **(tls if url.startswith("https") else {})
        )

    def get(self, path):
        with self._client.get(path) as response:
            return bytes(response.read())

    def begin(self, path):
        return self._client.get(path)


class Httpx:
    options: ClassVar = {"backoff": "retries=10", "expiry": "keepalive_expiry=1"}

    def __init__(self, url, size, ca, option):
        import httpx

        expiry = {"keepalive_expiry": 1} if option == "expiry" else {}
        transport = httpx.HTTPTransport(
            verify=ssl.create_default_context(cafile=ca),
            limits=httpx.Limits(max_connections=size, max_keepalive_connections=size, **expiry),
            retries=10 if option == "backoff" else 0,
        )
        self._client = httpx.Client(base_url=url, transport=transport, trust_env=False)

    def get(self, path):
        return self._client.get(path).content

    def begin(self, path):
        return self._client.send(self._client.build_request("GET", path), stream=True)


CLIENTS = {
    kind.__name__.lower(): kind for kind in (Greenpool, Urllib3, Requests, Geventhttpclient, Httpx)
}
