"""Client on HTTP/2 over TLS, beside httpx, against nginx."""

import gc
import ssl
import tracemalloc

import httpx

from benchmarks.harness import compare, concurrently, measure, scaled
from benchmarks.suites.client import batch, placed, varied_paths
from greenpool.http import Client
from tests.servers import Certificates, Nginx
from tests.servers.content import SMALL_BODY, file_content

# httpx puts every request on one connection and fails beyond the server's limit.
ROOMY = "http2_max_concurrent_streams 1000;"


def races(url, ca):
    context = ssl.create_default_context(cafile=ca)
    with (
        Client(url, verify=ca, http2=True, trust_env=False) as ours,
        httpx.Client(base_url=url, verify=context, http2=True, trust_env=False, timeout=60) as peer,
    ):
        if {ours.get("/protocol").text, peer.get("/protocol").text} != {"HTTP/2.0"}:
            raise AssertionError("a client is not on HTTP/2")

        def race(work, call, expected, total, greenlets, target):
            return compare(
                work,
                batch(lambda n: call(ours, n).content, expected, total, greenlets),
                {"httpx": batch(lambda n: call(peer, n).content, expected, total, greenlets)},
                target=target,
            )

        paths = varied_paths("/items")
        for greenlets, target in ((1, 1), (50, 6), (500, 6)):
            yield race(
                f"HTTP/2 small GET, {greenlets} at once",
                lambda client, n: client.get(paths[n % len(paths)]),
                SMALL_BODY,
                3000,
                greenlets,
                target,
            )
        for size, label, total in (("1m", "1 MiB", 100), ("10m", "10 MiB", 10)):
            content = file_content(size)
            yield race(
                f"HTTP/2 {label} download",
                lambda client, n, size=size: client.get(f"/files/{size}?{n}"),
                content,
                total,
                10 if size == "1m" else 1,  # httpx fails on parallel downloads of 10 MiB
                2,
            )
            # Parallel uploads can hang httpx, so both clients do one at a time.
            yield race(
                f"HTTP/2 {label} upload",
                lambda client, n, body=content: client.post(
                    "/upload", **{"data" if client is ours else "content": body}
                ),
                str(len(content)).encode(),
                total,
                1,
                2,
            )


def growth(url, ca):
    """KiB by which Python's heap grows over 200,000 streams, after 20,000 to warm up."""
    with Client(url, verify=ca, http2=True, trust_env=False) as client:

        def heap_after(streams):
            concurrently(50, streams, lambda n: client.get(f"/items?{n}").raise_for_status())
            gc.collect()
            return tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        try:
            before = heap_after(20_000)
            return (heap_after(scaled(200_000)) - before) / 1024
        finally:
            tracemalloc.stop()


def cold_burst(url, ca):
    with Client(url, verify=ca, http2=True, trust_env=False) as client:
        concurrently(100, 100, lambda n: client.get("/").raise_for_status())
        return client.pool.stats().created


def run():
    with Certificates() as certs, Nginx(certs, locations=ROOMY) as nginx, placed(nginx):
        url, ca = nginx.https_url, certs.ca
        yield from races(url, ca)
        yield measure(
            "HTTP/2 cold burst of 100", lambda: cold_burst(url, ca), "connections", limit=1
        )
        yield measure(
            "HTTP/2 growth over 200,000 streams", lambda: growth(url, ca), "KiB", limit=1024
        )
