"""urllib3 and requests under ``patch_urllib3()``, beside the same calls without it, on nginx."""

import io
from contextlib import nullcontext

import requests
import urllib3

import greenpool
from benchmarks.harness import compare, concurrently, restart_clock
from benchmarks.suites.client import GREENLETS, batch, varied_paths
from tests.servers import Certificates, Nginx
from tests.servers.content import LARGE_JSON, SMALL_BODY, file_content

SIZES = (("64k", "64 KiB", 2000), ("1m", "1 MiB", 300), ("10m", "10 MiB", 50))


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

    return compare(work, contender(True), {"stock": contender(False)}, target=target, rounds=5)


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


def session_calls(url, ca):
    session = requests.Session()
    session.trust_env = False
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=GREENLETS))
    return lambda n: session.get(f"{url}?id={n}", verify=ca).content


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
    with Certificates() as certs, Nginx(certs) as nginx:
        url, secure, ca = nginx.url, nginx.https_h1_url, certs.ca
        yield from pools("plain", url, {}, 5)
        yield from pools("TLS", secure, {"ssl_context": certs.client_context()}, 5)
        yield race(
            "urllib3 pool, chunked", pool_calls(url, "/chunked", {}, fetch), LARGE_JSON, 2000
        )
        closing = pool_calls(url, "/items", {"headers": {"Connection": "close"}}, fetch)
        yield race("urllib3 pool, no keep-alive", closing, SMALL_BODY, 1000, None)
        yield from uploads(url)
        yield race("PoolManager, small GET", lambda: manager_calls(url), SMALL_BODY, 10_000, 2)
        yield race("Session, small GET", lambda: session_calls(url, ca), SMALL_BODY, 3000, 1.2)
        yield race(
            "Session, 1 MiB",
            lambda: session_calls(f"{url}/files/1m", ca),
            file_content("1m"),
            200,
            greenlets=5,
        )
        yield from bare_calls(url, secure, certs)


def bare_calls(url, secure, certs):
    def calls(url, verify=True):
        return lambda: lambda n: requests.get(f"{url}/items?id={n}", verify=verify).content

    # What ``verify=True`` loads, with the test authority added.
    bundle = certs.directory / "bundle.pem"
    with open(requests.certs.where()) as public, open(certs.ca) as own:
        bundle.write_text(f"{public.read()}\n{own.read()}")

    def throwaway(n):
        with requests.Session() as session:
            return session.get(f"{url}/items?id={n}").content

    yield race("a new Session for each call", lambda: throwaway, SMALL_BODY, 500, None, 5)
    yield race("requests.get, plain", calls(url), SMALL_BODY, 500, greenlets=5)
    yield race("requests.get, TLS", calls(secure, str(bundle)), SMALL_BODY, 60, 10, 5)
    yield race("requests.get, TLS, one authority", calls(secure, certs.ca), SMALL_BODY, 150, 1, 5)
