"""Client on HTTP/1.1, beside geventhttpclient, urllib3 and requests, against nginx."""

import gc
import io
import json
import os
import random
import ssl
import zlib
from contextlib import contextmanager
from http.cookiejar import CookieJar
from urllib.parse import urlencode

import psutil
import requests
import urllib3
from geventhttpclient import HTTPClient
from geventhttpclient.useragent import UserAgent
from zlib_ng import zlib_ng

from benchmarks.harness import compare, concurrently, measure, scaled
from greenpool.http import Client
from tests.servers import Certificates, Nginx, Tinyproxy
from tests.servers.content import LARGE_JSON, SMALL_BODY, file_content
from tests.support import ScriptedServer

GREENLETS = 50
MIB = 1 << 20
#: By default geventhttpclient reads 4 KiB at a time, which costs it a third more on a large body.
BLOCK_SIZE = 96 * 1024


def batch(call, expected, total, greenlets=GREENLETS):
    """A contender that makes ``total`` calls and checks the body of each."""

    def operation(number):
        if call(number) != expected:
            raise AssertionError("a wrong reply")

    return lambda: concurrently(greenlets, max(scaled(total), min(greenlets, total)), operation)


@contextmanager
def placed(server, *, apart=True):
    """Give the server a core of its own, as a real one has, or else the client's only core.

    Left to itself the scheduler picks either, and a small call's ratio differs by a third.
    """
    if not hasattr(os, "sched_setaffinity") or len(cores := os.sched_getaffinity(0)) < 2:
        yield
        return
    its, before = {max(cores)}, os.sched_getaffinity(server.pid)
    os.sched_setaffinity(server.pid, its)
    os.sched_setaffinity(0, cores - its if apart else its)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        os.sched_setaffinity(server.pid, before)


def varied_paths(path):
    rng = random.Random(path)
    return [f"{path}?id={rng.getrandbits(rng.randrange(8, 128)):x}" for _ in range(4999)]


class Contenders:
    """One client of each kind for an origin, each with room for every greenlet."""

    def __init__(self, url, ca, greenlets=GREENLETS, proxy=None):
        self.url = url
        self.greenlets = greenlets
        self.ours = Client(url, verify=ca, max_size=greenlets, proxy=proxy, trust_env=False)
        tls = {"ssl_context_factory": lambda **_: ssl.create_default_context(cafile=ca)}
        self.gevent = HTTPClient.from_url(
            url,
            concurrency=greenlets,
            block_size=BLOCK_SIZE,
            **(tls if url.startswith("https") else {}),
        )
        options = {"maxsize": greenlets, "retries": False}
        if url.startswith("https"):
            options["ssl_context"] = ssl.create_default_context(cafile=ca)
        self.urllib3 = urllib3.connection_from_url(url, **options)

    def fetch(self, work, path, expected, total, target, against=None, headers=None):
        paths = varied_paths(path)

        def ours(n):
            return self.ours.get(paths[n % 4999], headers=headers and headers(n)).content

        def bare(n):
            return self.ours.get(paths[n % 4999]).content

        def gevent(n):
            return self.gevent.get(paths[n % 4999], headers=headers(n) if headers else {}).read()

        def stock(n):
            return self.urllib3.urlopen("GET", paths[n % 4999], headers=headers and headers(n)).data

        peers = {"geventhttpclient": gevent, "urllib3": stock}
        return self.race(work, ours if headers else bare, peers, expected, total, target, against)

    def submit(self, work, body, length, total):
        return self.race(
            work,
            lambda n: self.ours.post("/upload", body()).content,
            {
                "geventhttpclient": lambda n: self.gevent.post(
                    "/upload", body(), {"Content-Length": str(length)}
                ).read(),
                "urllib3": lambda n: (
                    self.urllib3.urlopen(
                        "POST", "/upload", body(), {"Content-Length": str(length)}
                    ).data
                ),
            },
            str(length).encode(),
            total,
            rounds=15,  # the kernel's cost for a large send moves by a third between rounds
        )

    def race(self, work, ours, peers, expected, total, target=1, against=None, rounds=None):
        return compare(
            work,
            batch(ours, expected, total, self.greenlets),
            {name: batch(call, expected, total, self.greenlets) for name, call in peers.items()},
            target=target,
            rounds=rounds or (7 if target > 1 else 3),
            against=against,
        )


def downloads(plain, secure):
    def own_headers(n):
        return {"X-Request-Id": str(n), "Accept": "application/json", "X-Tenant": f"t{n % 97}"}

    for name, each in (("plain", plain), ("TLS", secure)):
        yield each.fetch(f"small GET, {name}", "/items", SMALL_BODY, 5000, 2.5)
        for size, total, target in (("64k", 2000, 2.5), ("1m", 150, 1), ("10m", 20, 1)):
            fair = target if each is plain else 1
            path, label = f"/files/{size}", {"64k": "64 KiB", "1m": "1 MiB", "10m": "10 MiB"}[size]
            peer = "geventhttpclient" if fair > 1 else None
            yield each.fetch(f"{label} body, {name}", path, file_content(size), total, fair, peer)
    yield plain.fetch("3 request headers", "/items", SMALL_BODY, 3000, 1, headers=own_headers)
    yield plain.fetch("chunked reply", "/chunked", LARGE_JSON, 2000, 2)
    yield plain.race(
        "reply with 30 headers, one read",
        lambda n: plain.ours.get(f"/headers?{n}").headers["x-header-7"],
        {
            "geventhttpclient": lambda n: _read(plain.gevent.get(f"/headers?{n}"))["x-header-7"],
            "urllib3": lambda n: plain.urllib3.urlopen("GET", f"/headers?{n}").headers[
                "x-header-7"
            ],
        },
        "value-7",
        1500,
    )
    gzip = {"Accept-Encoding": "gzip"}

    def inflating_with(library):
        return lambda n: library.decompress(plain.gevent.get(f"/gzip?{n}", headers=gzip).read(), 31)

    yield plain.race(
        "gzip reply",
        lambda n: plain.ours.get(f"/gzip?{n}").content,
        {
            "geventhttpclient": inflating_with(zlib),  # as its own UserAgent does
            "geventhttpclient with zlib-ng": inflating_with(zlib_ng),
            "urllib3": lambda n: plain.urllib3.urlopen("GET", f"/gzip?{n}", headers=gzip).data,
        },
        LARGE_JSON,
        1000,
        1.5,
        "geventhttpclient",
    )
    yield plain.race(
        "streamed 10 MiB",
        lambda n: sum(map(len, plain.ours.get("/files/10m", stream=True).iter_content(65536))),
        {
            "geventhttpclient": lambda n: _drain(plain.gevent.get("/files/10m")),
            "urllib3": lambda n: _drain(
                plain.urllib3.urlopen("GET", "/files/10m", preload_content=False)
            ),
        },
        10 << 20,
        50,
    )


def _read(response):
    response.read()
    return response


def _drain(response):
    size = 0
    while piece := response.read(65536):
        size += len(piece)
    return size


def uploads(plain, secure):
    json_type = {"Content-Type": "application/json"}

    def document(n):
        return {"id": n, "name": f"item {n}", "tags": ["a", "b"], "price": n / 7}

    yield plain.race(
        "JSON POST",
        lambda n: plain.ours.post("/items", json=document(n)).content,
        {
            "geventhttpclient": lambda n: plain.gevent.post(
                "/items", json.dumps(document(n)), json_type
            ).read(),
            "urllib3": lambda n: (
                plain.urllib3.urlopen("POST", "/items", json.dumps(document(n)), json_type).data
            ),
        },
        SMALL_BODY,
        2500,
    )
    yield plain.race(
        "query from params",
        lambda n: plain.ours.get("/items", params={"page": n, "q": f"two words {n}"}).content,
        {
            "geventhttpclient": lambda n: plain.gevent.get(
                "/items?" + urlencode({"page": n, "q": f"two words {n}"})
            ).read()
        },
        SMALL_BODY,
        2500,
    )
    megabyte = file_content("1m")
    blocks = [megabyte[start : start + 65536] for start in range(0, MIB, 65536)]
    yield plain.submit("1 MiB upload, bytes", lambda: megabyte, len(megabyte), 300)
    yield secure.submit("1 MiB upload, bytes, TLS", lambda: megabyte, len(megabyte), 300)
    yield plain.submit("1 MiB upload, file", lambda: io.BytesIO(megabyte), len(megabyte), 300)
    yield plain.race(
        "1 MiB upload, iterator",
        lambda n: plain.ours.post("/upload", iter(blocks)).content,
        {"urllib3": lambda n: plain.urllib3.urlopen("POST", "/upload", iter(blocks)).data},
        str(MIB).encode(),
        200,
    )
    for label, size, total in (("10 KiB", 10 << 10, 2000), ("1 MiB", 1 << 20, 200)):
        file = ("data.bin", megabyte[:size])
        yield plain.race(
            f"multipart, {label}",
            lambda n, file=file: plain.ours.post("/upload", {"n": n}, files={"f": file}).ok,
            {
                "urllib3": lambda n, file=file: (
                    plain.urllib3.request("POST", "/upload", fields={"n": n, "f": file}).status
                    == 200
                )
            },
            True,
            total,
        )


def features(nginx, plain, ca):
    agent = UserAgent(concurrency=GREENLETS, cookiejar=CookieJar())
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=GREENLETS))
    with Client(nginx.url, trust_env=False, keep_cookies=True) as client:
        calls = {
            "ours": lambda n: client.get(f"/cookies?{n}").content,
            "geventhttpclient with a jar": lambda n: (
                agent.urlopen(f"{nginx.url}/cookies?{n}").content
            ),
            "requests": lambda n: session.get(f"{nginx.url}/cookies?{n}").content,
            "geventhttpclient, no jar": lambda n: plain.gevent.get(
                f"/cookies?{n}", headers={"Cookie": "first=1; second=2"}
            ).read(),
        }
        for call in calls.values():
            call(0)
        yield plain.race("cookies both ways", calls.pop("ours"), calls, b"first=1; second=2", 1000)
    bare_agent = UserAgent(concurrency=GREENLETS)
    yield plain.race(
        "one redirect",
        lambda n: plain.ours.get(f"/redirect?{n}").content,
        {
            "geventhttpclient": lambda n: bare_agent.urlopen(f"{nginx.url}/redirect?{n}").content,
            "urllib3": lambda n: plain.urllib3.urlopen("GET", f"/redirect?{n}", retries=3).data,
        },
        SMALL_BODY,
        1000,
    )
    with Tinyproxy() as proxy:
        tunnelled = Contenders(nginx.https_h1_url, ca, 10, proxy.url)
        manager = urllib3.ProxyManager(proxy.url, maxsize=10, ca_certs=ca)
        yield tunnelled.race(
            "through a CONNECT proxy",
            lambda n: tunnelled.ours.get(f"/items?{n}").content,
            {"urllib3": lambda n: manager.request("GET", f"{tunnelled.url}/items?{n}").data},
            SMALL_BODY,
            1000,
        )
        forwarded = Contenders(nginx.url, ca, 10, proxy.url)
        yield forwarded.race(
            "through a forwarding proxy, which closes each time",
            lambda n: forwarded.ours.get(f"/items?{n}").content,
            {"urllib3": lambda n: manager.request("GET", f"{nginx.url}/items?{n}").data},
            SMALL_BODY,
            300,
        )
    cold = Contenders(nginx.https_h1_url, ca, 5)
    close = {"Connection": "close"}
    yield cold.race(
        "cold TLS connect",
        lambda n: cold.ours.get("/", headers=close).content,
        {"urllib3": lambda n: cold.urllib3.urlopen("GET", "/", headers=close).data},
        SMALL_BODY,
        100,
    )


class Growth:
    """The most that resident memory was seen to rise, in MiB."""

    def __init__(self):
        self._process = psutil.Process()
        gc.collect()
        self._start = self._process.memory_info().rss
        self.peak = 0.0

    def sample(self):
        self.peak = max(self.peak, (self._process.memory_info().rss - self._start) / MIB)
        return self.peak


def memory(nginx):
    size = scaled(1024) * MIB
    path = nginx.root / "files" / "huge"
    with path.open("wb") as sparse:
        sparse.truncate(size)

    def download():
        growth, received = Growth(), 0
        for piece in client.get("/files/huge", stream=True).iter_content():
            received += len(piece)
            growth.sample()
        if received != size:
            raise AssertionError("a wrong reply")
        return growth.peak

    def upload():
        def sink(sock):  # nginx would write it all to disk
            left = size - len(sock.recv(4096).partition(b"\r\n\r\n")[2])
            while left and (data := sock.recv(65536)):
                left -= len(data)
                growth.sample()
            sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

        growth = Growth()
        with ScriptedServer(sink) as server, path.open("rb") as file:
            client.put(f"http://127.0.0.1:{server.port}", file).raise_for_status()
        return growth.peak

    def many_requests():
        def call(n):
            return client.get(f"/items/{n}").content

        batch(call, SMALL_BODY, 20_000)()
        growth = Growth()
        batch(call, SMALL_BODY, 1_000_000)()
        return growth.sample()

    with Client(nginx.url, trust_env=False) as client:
        yield measure(f"memory added by a {size // MIB:,} MiB download", download, "MiB", limit=20)
        yield measure(f"memory added by a {size // MIB:,} MiB upload", upload, "MiB", limit=20)
        work = f"memory added by {scaled(1_000_000):,} requests"
        yield measure(work, many_requests, "MiB", limit=1)


def run():
    with Certificates() as certs, Nginx(certs) as nginx, placed(nginx):
        yield from memory(nginx)  # first, before other rows leave free memory to hide in
        plain = Contenders(nginx.url, certs.ca)
        secure = Contenders(nginx.https_h1_url, certs.ca)
        yield from downloads(plain, secure)
        for greenlets in (1, 1000):
            each = Contenders(nginx.url, certs.ca, greenlets)
            yield each.fetch(f"small GET, {greenlets} at once", "/items", SMALL_BODY, 3000, 1)
        yield from uploads(plain, secure)
        yield from features(nginx, plain, certs.ca)
