"""redis-py on native threads, in a program that is not monkey-patched."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import compare, scaled
from benchmarks.suites.redis import KEYS, OURS, STOCK, VALUES, get, make_clients
from tests.servers import Certificates, Redis

THREADS = 16


def batch(executor, client):
    total = scaled(4000)

    def do_share(first):
        for number in range(first, total, THREADS):
            get(client, number)

    list(executor.map(do_share, range(THREADS)))
    return total


def run():
    with ExitStack() as stack:
        server = stack.enter_context(Redis(stack.enter_context(Certificates())))
        clients = make_clients(stack, server.url)
        clients[STOCK].mset(dict(zip(KEYS, VALUES, strict=True)))
        executor = stack.enter_context(ThreadPoolExecutor(THREADS))
        batches = {name: partial(batch, executor, client) for name, client in clients.items()}
        work = f"Redis: GET, {THREADS} native threads"
        yield compare(work, batches.pop(OURS), batches, target=1, against=STOCK, rounds=5)
