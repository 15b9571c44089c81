"""The contenders. Each takes the server's URL and a CA file, and returns ``get(path, seconds)``.

``seconds`` is the caller's deadline. Unless a contender is told it, a ``gevent.Timeout`` around
the call enforces it.
"""

import socket
from urllib.parse import urlsplit

import gevent

from benchmarks.overload.server import SLOTS


def under_timeout(get):
    def limited(path, seconds):
        with gevent.Timeout(seconds, TimeoutError):
            return get(path)

    return limited


def ask(sock, path):
    sock.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
    return sock.recv(4096).partition(b"\r\n\r\n")[2]


def greenpool_client(url, ca, **settings):
    from greenpool.http import Client

    client = Client(url, verify=ca or True, trust_env=False, **{"max_size": SLOTS, **settings})
    return lambda path, seconds: client.get(path, timeout=seconds).content


def greenpool_http2(url, ca):
    return greenpool_client(url, ca, http2="prior-knowledge", max_size=1)


def greenpool_sockets(url, ca):
    from greenpool import URIPool
    from greenpool.makers import SocketMaker
    from greenpool.wire.tls import TLSSettings

    uri = url.replace("https", "tls").replace("http", "tcp")
    maker = SocketMaker(ssl_context=ca and TLSSettings(ca).context())
    pool = URIPool(uri, maker, max_size=SLOTS)

    def get(path):
        with pool.connection() as sock:
            return ask(sock, path)

    return under_timeout(get)


def urllib3_pool(url, ca, pool_timeout=None):
    import urllib3

    pool = urllib3.connection_from_url(url, maxsize=SLOTS, block=True, retries=False)
    return under_timeout(lambda path: pool.request("GET", path, pool_timeout=pool_timeout).data)


def urllib3_tuned(url, ca):
    """A limit on the queue that was chosen by someone who knew the deadline and the work."""
    return urllib3_pool(url, ca, pool_timeout=0.8)


def geventhttpclient_pool(url, ca):
    from geventhttpclient import HTTPClient

    client = HTTPClient.from_url(url, concurrency=SLOTS)

    def get(path):
        with client.get(path) as response:
            return response.read()

    return under_timeout(get)


def httpx_pool(url, ca):
    import httpx

    client = httpx.Client(base_url=url, limits=httpx.Limits(max_connections=SLOTS), trust_env=False)
    return under_timeout(lambda path: client.get(path).content)


def queue_pool(url, ca):
    from sqlalchemy.pool import QueuePool

    address = urlsplit(url)
    pool = QueuePool(
        lambda: socket.create_connection((address.hostname, address.port)),
        pool_size=SLOTS,
        max_overflow=0,
        reset_on_return=None,
    )

    def get(path):
        connection = pool.connect()
        try:
            return ask(connection.dbapi_connection, path)
        except BaseException:
            connection.invalidate()  # as an engine does when a query is interrupted
            raise
        finally:
            connection.close()

    return under_timeout(get)


KNOWN, HIDDEN, HTTP2 = "Client, deadline known", "URIPool, deadline hidden", "Client on HTTP/2"
CLIENTS = {
    KNOWN: greenpool_client,
    HIDDEN: greenpool_sockets,
    HTTP2: greenpool_http2,
    "urllib3": urllib3_pool,
    "urllib3, pool_timeout=0.8": urllib3_tuned,
    "geventhttpclient": geventhttpclient_pool,
    "httpx": httpx_pool,
    "QueuePool": queue_pool,
}
