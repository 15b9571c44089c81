"""urllib3, requests and botocore under ``patch_urllib3()``, beside the same calls without it."""

import http.client
import io
from contextlib import nullcontext
from functools import partial
from unittest import mock

import botocore.session
import requests
import urllib3
from botocore.config import Config

import greenpool
from benchmarks.harness import compare, concurrently, restart_clock
from benchmarks.suites.client import GREENLETS, batch, varied_paths
from tests.servers import Certificates, Nginx
from tests.servers.content import LARGE_JSON, SMALL_BODY, file_content

SIZES = (("64k", "64 KiB", 2000), ("1m", "1 MiB", 300), ("10m", "10 MiB", 50))
HEADLINES = ("Session, ordinary GET", "PoolManager, small GET")
COOKIES = ("/cookies",)
#: A reply that renews a session cookie, and one with the fields that S3 sends with an object.
LOCATIONS = f"""
location = /renew {{
    add_header Set-Cookie "session=$request_id; Path=/; Max-Age=3600; HttpOnly";
    return 200 '{SMALL_BODY.decode()}';
}}
location /bucket/ {{
    add_header x-amz-id-2 $request_id$request_id;
    add_header x-amz-request-id $request_id;
    add_header x-amz-server-side-encryption AES256;
    add_header Last-Modified "Mon, 05 Jan 2026 10:00:00 GMT";
    add_header ETag '"$request_id"';
    add_header Accept-Ranges bytes;
    return 200 '{SMALL_BODY.decode()}';
}}
"""


def race(work, make, expected, total, target=1, greenlets=GREENLETS):
    """``make()`` gives a call. Each side gets its own, and ours runs with the patch in place."""

    def contender(patched):
        # Undoing the patch closes its connections, so both sides connect before each batch.
        def run():
            with greenpool.patch_urllib3() if patched else nullcontext():
                call = make()
                concurrently(greenlets, greenlets, call)
                restart_clock()
                return batch(call, expected, total, greenlets)()

        return run

    ours, peers = contender(True), {"stock": contender(False)}
    return compare(work, ours, peers, target=target, rounds=5, headline=work in HEADLINES)


def pool_calls(url, path, options, send):
    def make():
        pool = urllib3.connection_from_url(url, maxsize=GREENLETS, retries=False, **options)
        paths = varied_paths(path)
        return lambda n: send(pool, paths[n % len(paths)])

    return make


def fetch(pool, path):
    return pool.urlopen("GET", path).data


def stream(pool, path):
    return b"".join(pool.urlopen("GET", path, preload_content=False).stream())


def manager_calls(url):
    manager = urllib3.PoolManager(maxsize=GREENLETS, retries=False)
    return lambda n: manager.request("GET", f"{url}/items?id={n}").data


def session_calls(url, ca, cookies=(), path="/items"):
    """An ordinary call, on default settings: a new URL, a header each way, and the body."""

    def call(n):
        headers = {"X-Request-Id": f"{n:x}"}
        target = url + paths[n % len(paths)]
        response = session.get(target, headers=headers, timeout=10, verify=ca)
        return response.headers["Content-Type"] and response.content

    paths = varied_paths(path)
    session = requests.Session()
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=GREENLETS))
    for step in cookies:
        assert session.get(url + step, verify=ca).cookies
    return call


def json_posts(url):
    session = requests.Session()
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=GREENLETS))
    return lambda n: session.post(f"{url}/orders/{n}", json={"id": n}, params={"v": n}).content


def s3_calls(url, ca):
    session = botocore.session.Session()
    s3 = session.create_client(
        "s3",
        "us-east-1",
        endpoint_url=url,
        verify=ca,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(max_pool_connections=GREENLETS, defaults_mode="legacy"),
    )
    return lambda n: s3.get_object(Bucket="bucket", Key=f"photos/{n}.json")["Body"].read()


def throwaway_session(url):
    def call(n):
        with requests.Session() as session:
            return session.get(f"{url}/items?id={n}").content

    return call


def throwaway_manager(url):
    return lambda n: urllib3.PoolManager().request("GET", f"{url}/items?id={n}").data


def pools(name, url, options, few):
    def calls(path, send=fetch):
        return pool_calls(url, path, options, send)

    yield race(f"urllib3 pool, small GET, {name}", calls("/items"), SMALL_BODY, 10_000, 2)
    for size, label, total in SIZES:
        path, content = f"/files/{size}", file_content(size)
        yield race(f"urllib3 pool, {label}, {name}", calls(path), content, total, greenlets=few)
    yield race(
        f"urllib3 pool, 10 MiB streamed, {name}",
        calls("/files/10m", stream),
        file_content("10m"),
        50,
        greenlets=few,
    )


def uploads(url):
    content = file_content("1m")
    length = {"Content-Length": str(len(content))}
    for kind, body in (("bytes", lambda: content), ("file", lambda: io.BytesIO(content))):

        def send(pool, path, body=body):
            return pool.urlopen("POST", path, body(), length).data

        calls = pool_calls(url, "/upload", {}, send)
        yield race(f"urllib3 pool, 1 MiB upload, {kind}", calls, b"%d" % len(content), 500, 1, 5)


def run():
    with Certificates() as certs, Nginx(certs, locations=LOCATIONS) as nginx:
        url, secure, ca = nginx.url, nginx.https_h1_url, certs.ca
        yield from pools("plain", url, {}, 5)
        yield from pools("TLS", secure, {"ssl_context": certs.client_context()}, 5)
        yield race(
            "urllib3 pool, chunked", pool_calls(url, "/chunked", {}, fetch), LARGE_JSON, 2000
        )
        closing = pool_calls(url, "/items", {"headers": {"Connection": "close"}}, fetch)
        yield race("urllib3 pool, no keep-alive", closing, SMALL_BODY, 1000)
        yield from uploads(url)
        yield race("PoolManager, small GET", lambda: manager_calls(url), SMALL_BODY, 10_000, 2)
        yield from sessions(url, secure, ca)
        yield race("botocore, get_object", lambda: s3_calls(url, ca), SMALL_BODY, 1000, 1.25)
        yield race("a new Session for each call", lambda: throwaway_session(url), SMALL_BODY, 500)
        yield race("a new manager for each call", lambda: throwaway_manager(url), SMALL_BODY, 500)
        named = url.replace(nginx.host, "localhost")
        closing = pool_calls(named, "/items", {"headers": {"Connection": "close"}}, fetch)
        yield race("urllib3 pool, no keep-alive, by name", closing, SMALL_BODY, 1000)
        yield from bare_calls(url, secure, certs)


def sessions(url, secure, ca):
    for work, make, target in (
        ("Session, ordinary GET", partial(session_calls, url, ca), 2),
        ("Session, ordinary GET, TLS", partial(session_calls, secure, ca), 2),
        ("Session, ordinary GET with cookies", partial(session_calls, url, ca, COOKIES), 2),
        ("Session, each reply sets a cookie", partial(session_calls, url, ca, path="/renew"), 1),
        ("Session, JSON POST", partial(json_posts, url), 2),
    ):
        yield race(work, make, SMALL_BODY, 2000, target)
    large = partial(session_calls, url, ca, path="/files/1m")
    yield race("Session, 1 MiB", large, file_content("1m"), 200, greenlets=5)
    stock = http.client.HTTPConnection.getresponse
    with mock.patch.object(http.client.HTTPConnection, "getresponse", lambda self: stock(self)):
        yield race("Session, http.client hooked", partial(session_calls, url, ca), SMALL_BODY, 2000)


def bare_calls(url, secure, certs):
    def calls(url, verify=True):
        return lambda: lambda n: requests.get(f"{url}/items?id={n}", verify=verify).content

    # What ``verify=True`` loads, with the test authority added.
    bundle = certs.directory / "bundle.pem"
    with open(requests.certs.where()) as public, open(certs.ca) as own:
        bundle.write_text(f"{public.read()}\n{own.read()}")

    yield race("requests.get, plain", calls(url), SMALL_BODY, 500, greenlets=5)
    yield race("requests.get, TLS", calls(secure, str(bundle)), SMALL_BODY, 60, 10, 5)
    yield race("requests.get, TLS, one authority", calls(secure, certs.ca), SMALL_BODY, 150, 1, 5)
