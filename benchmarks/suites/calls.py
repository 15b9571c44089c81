"""Client's ordinary call beside the fastest clients, and what each of its features adds to it.

An ordinary call has a new URL and a request header of its own, and reads one header of the reply
and the body.
"""

import math
from functools import partial
from urllib.parse import quote

import requests
from gevent import socket
from geventhttpclient import HTTPClient

from benchmarks.flat_client import FlatClient
from benchmarks.harness import compare, scaled
from benchmarks.native_clients import CurlMulti, Reqwest
from benchmarks.suites.client import GREENLETS, Contenders, batch, placed
from greenpool.http import Client
from greenpool.wire.channel import Channel
from tests.servers import Certificates, Nginx
from tests.servers.content import LARGE_JSON, SMALL_BODY

CALLS = 5000
ANSWER = ("application/json", SMALL_BODY)


def ordinary(client, path="/users/{}/orders?page=2".format):
    def call(n):
        response = client.get(path(n), headers={"X-Request-Id": f"r-{n}"})
        return response.headers["content-type"], response.content

    return call


def ordinary_in_geventhttpclient(client, path="/users/{}/orders?page=2".format):
    def call(n):
        response = client.get(path(n), headers={"X-Request-Id": f"r-{n}"})
        return response["content-type"], response.read()

    return call


def beside_geventhttpclient(nginx, ca):
    for work, url, greenlets, target in (
        ("ordinary call", nginx.url, GREENLETS, 3),
        ("ordinary call, TLS", nginx.https_h1_url, GREENLETS, 1),
        ("ordinary call, one greenlet", nginx.url, 1, 2),
        ("ordinary call, 500 greenlets", nginx.url, 500, 1),
    ):
        each = Contenders(url, ca, greenlets)
        yield compare(
            work,
            batch(ordinary(each.ours), ANSWER, CALLS, greenlets),
            {
                "geventhttpclient": batch(
                    ordinary_in_geventhttpclient(each.gevent), ANSWER, CALLS, greenlets
                )
            },
            target=target,
            headline=greenlets == GREENLETS,
        )
    awkward = "/files of {}/résumé final.pdf".format
    peer = HTTPClient.from_url(nginx.url, concurrency=GREENLETS)
    yield compare(
        "ordinary call, a path that needs quoting",
        batch(ordinary(Client(nginx.url, trust_env=False), awkward), ANSWER, CALLS),
        {
            "geventhttpclient": batch(
                ordinary_in_geventhttpclient(peer, lambda n: quote(awkward(n))), ANSWER, CALLS
            )
        },
        target=1,
    )


def on_a_shared_core(nginx, ca):
    each = Contenders(nginx.url, ca)
    yield compare(
        "ordinary call, with the server on the client's core",
        batch(ordinary(each.ours), ANSWER, CALLS),
        {"geventhttpclient": batch(ordinary_in_geventhttpclient(each.gevent), ANSWER, CALLS)},
        target=1,
    )


def beside_native_code(url):
    client, curl, reqwest = Client(url, trust_env=False), CurlMulti(url), Reqwest()

    def in_curl(n):
        return curl.get(f"/users/{n}/orders?page=2", {"X-Request-Id": f"r-{n}"}, "content-type")

    async def in_reqwest(n):
        request = reqwest.client.get(f"{url}/users/{n}/orders?page=2")
        response = await request.header("X-Request-Id", f"r-{n}").build().send()
        return response.get_header("content-type"), await response.bytes()

    async def bare_in_reqwest(n):
        return await (await reqwest.client.get(f"{url}/items?id={n}").build().send()).bytes()

    yield compare(
        "ordinary call, beside native code",
        batch(ordinary(client), ANSWER, CALLS),
        {
            "pycurl": batch(in_curl, ANSWER, CALLS),
            "pyreqwest": reqwest.batch(in_reqwest, ANSWER, scaled(CALLS), GREENLETS),
        },
        target=1,
        headline=True,
    )
    bare = batch(lambda n: client.get(f"/items?id={n}").content, SMALL_BODY, CALLS)
    peers = {
        "pycurl": (batch(lambda n: curl.get(f"/items?id={n}"), SMALL_BODY, CALLS), 2),
        "pyreqwest": (reqwest.batch(bare_in_reqwest, SMALL_BODY, scaled(CALLS), GREENLETS), 1.4),
    }
    for name, (peer, target) in peers.items():
        yield compare(f"GET that reads no header, beside {name}", bare, {name: peer}, target=target)


def beside_a_bare_socket(nginx, greenlets):
    """What the kernel and gevent cost by themselves: this pools nothing and parses nothing."""
    sockets = [socket.create_connection((nginx.host, nginx.port)) for _ in range(greenlets)]

    def bare(n):
        sock = sockets[n % greenlets]
        head = b"GET /users/%d/orders?page=2 HTTP/1.1\r\nHost: a\r\nX-Request-Id: r-%d\r\n\r\n"
        sock.send(head % (n, n))
        return sock.recv(4096)[-len(SMALL_BODY) :]

    yield compare(
        f"ordinary call, {greenlets} at once, beside a bare socket",
        batch(ordinary(Client(nginx.url, trust_env=False)), ANSWER, CALLS, greenlets),
        {"gevent's socket": batch(bare, SMALL_BODY, CALLS, greenlets)},
    )


def what_limits_it(nginx, ca):
    """Callers that leave out work which a client must do, beside geventhttpclient."""
    each = Contenders(nginx.url, ca)
    pool = each.ours.pool.pool_for(nginx.url)
    defaults = "Host: a\r\n" + "".join(each.ours.headers.lines.values())
    address = (nginx.host, nginx.port)
    channels = [Channel(socket.create_connection(address), 60) for _ in range(GREENLETS)]

    def unchecked(n):
        with pool.borrow() as token:
            exchange, fields = token.raw.exchange, f"{defaults}X-Request-Id: r-{n}\r\n"
            exchange.send("GET", f"/users/{n}/orders?page=2", fields, None, None, math.inf)
            reply = exchange.receive()
            return reply.value("content-type"), reply.read_all()

    def unparsed(n):
        channel, reads = channels[n % GREENLETS], []
        channel.send_nowait(b"GET /chunked?%d HTTP/1.1\r\nHost: a\r\n\r\n" % n)
        while not (reads and reads[-1].endswith(b"0\r\n\r\n")):  # nginx writes that in one piece
            channel.wait()
            reads.append(channel.recv_nowait())
        return len(b"".join(reads)) > len(LARGE_JSON)

    peers = {
        "geventhttpclient": batch(ordinary_in_geventhttpclient(each.gevent), ANSWER, CALLS),
        "Client": batch(ordinary(each.ours), ANSWER, CALLS),
    }
    for work, call in (
        ("a loan and an exchange, with no Client", unchecked),
        ("a client that is one function, with no features", ordinary(FlatClient(each.ours))),
    ):
        ours = batch(call, ANSWER, CALLS)
        yield compare(f"the limit: {work}", ours, peers, against="geventhttpclient", rounds=11)
    peer = batch(lambda n: each.gevent.get(f"/chunked?{n}").read(), LARGE_JSON, 2000)
    yield compare(
        "the limit: a chunked reply that is read but not parsed",
        batch(unparsed, True, 2000),
        {"geventhttpclient": peer},
    )


def features(url):
    def passing(request, send):
        return send(request)

    def sign(request):
        request.headers["Authorization"] = "Bearer token"
        return request

    def contender(**settings):
        return batch(ordinary(Client(url, trust_env=False, **settings)), ANSWER, CALLS // 2)

    plain = {"a plain Client": contender()}
    for work, settings, most in (
        ("one trivial middleware", {"middleware": [passing]}, 1.15),
        ("ten trivial middlewares", {"middleware": [passing] * 10}, None),
        ("retries that are not needed", {"retries": 3}, 1.03),
        ("an auth function", {"auth": sign}, None),
        ("the client's params", {"params": {"key": "abc"}}, None),
        ("the client's cookies", {"cookies": {"theme": "dark"}}, None),
    ):
        target = most and round(1 / most, 2)
        yield compare(f"with {work}", contender(**settings), plain, target=target, rounds=15)


def events(nginx):
    """requests has no parser for events, so the peer only cuts the same stream into lines."""
    client, session = Client(nginx.url, trust_env=False), requests.Session()
    session.trust_env = False
    for size in (200, 20_000):
        count, path = 4_000_000 // size, f"/files/events-{size}"
        stream = "".join(f"id: {n}\ndata: {n:x>{size}}\n\n" for n in range(count))
        (nginx.root / path[1:]).write_text(stream)

        def parsed(path=path, size=size):
            found = client.get(path, stream=True).iter_events()
            return sum(len(event.data) == size for event in found)

        def in_lines(caller, url=nginx.url + path, size=size):
            lines = caller.get(url, stream=True).iter_lines(65536)
            return sum(len(line.decode().removeprefix("data: ")) == size for line in lines)

        ours, theirs = partial(in_lines, client), partial(in_lines, session)
        if not parsed() == ours() == theirs() == count:
            raise AssertionError("a wrong reply")
        peer = {"requests' iter_lines": theirs}
        yield compare(f"an event of {size:,} bytes", parsed, peer, target=1)
        yield compare(f"an event of {size:,} bytes, only cut into lines", ours, peer, target=1)


def run():
    with Certificates() as certs, Nginx(certs) as nginx:
        with placed(nginx, apart=False):
            yield from on_a_shared_core(nginx, certs.ca)
        with placed(nginx):
            yield from beside_geventhttpclient(nginx, certs.ca)
            yield from beside_native_code(nginx.url)
            yield from beside_a_bare_socket(nginx, GREENLETS)
            yield from beside_a_bare_socket(nginx, 1)
            yield from what_limits_it(nginx, certs.ca)
            yield from features(nginx.url)
            yield from events(nginx)
