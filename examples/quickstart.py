"""greenpool in a few seconds: reuse under load, a late connection, and the statistics.

Run it with ``python quickstart.py``. It starts its own server on loopback.
"""

import logging
import sys
from dataclasses import asdict

import gevent
from gevent.event import Event
from gevent.server import StreamServer

from greenpool import ConnectTimeout, URIPool
from greenpool.makers import SocketMaker


class ShoutingServer(StreamServer):
    """Greets each connection, if it is awake, and then answers each line in capitals."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0))
        self.accepted = 0
        self.awake = Event()
        self.awake.set()
        self.client_left = Event()

    def handle(self, sock, address):
        self.accepted += 1
        self.awake.wait()
        sock.sendall(b"welcome\n")
        with sock.makefile("rb") as lines:
            for line in lines:
                sock.sendall(line.upper())
        self.client_left.set()


def read_line(sock):
    with sock.makefile("rb") as lines:
        return lines.readline().decode().strip()


def shout(pool, text):
    with pool.connection() as sock:  # Waits its turn, and restores the connection whatever happens.
        sock.sendall(f"{text}\n".encode())
        return read_line(sock)


def reuse_under_load(pool, server):
    print("1. Reuse under load")
    words = [f"hello {number}" for number in range(1000)]
    calls = [gevent.spawn(shout, pool, word) for word in words]
    right = sum(call.get() == word.upper() for call, word in zip(calls, words, strict=True))
    print(f"   {len(calls)} greenlets called at once, and {right} got the right reply.")
    print(f"   The server saw {server.accepted} connections.")


def late_connection(pool, server):
    print("\n2. A connection that comes too late")
    pool.retire_all()  # So that the next borrow has to connect.
    server.awake.clear()
    print("   The server now accepts connections, but does not greet them.")
    try:
        pool.borrow(connect_timeout=0.5)
    except ConnectTimeout as error:
        print(f"   ConnectTimeout: {error}")

    server.client_left.clear()
    server.awake.set()
    server.client_left.wait()
    print("   The server woke up and greeted a connection that nobody wanted any more.")
    print(f"   The pool closed it without being asked: late_closed={pool.stats().late_closed}")
    print(f"   The next call works: {shout(pool, 'back again')}")


def statistics(pool):
    print("\n3. Statistics")
    for name, value in asdict(pool.stats()).items():
        print(f"   {name:<17}{value:>5}")


def main():
    logging.basicConfig(stream=sys.stdout, format="   [%(name)s %(levelname)s] %(message)s")
    with ShoutingServer() as server:
        server.start()
        maker = SocketMaker(on_connect=read_line)  # The greeting is part of connecting.
        with URIPool(f"tcp://127.0.0.1:{server.server_port}", maker, max_size=5) as pool:
            reuse_under_load(pool, server)
            late_connection(pool, server)
            statistics(pool)


if __name__ == "__main__":
    main()
