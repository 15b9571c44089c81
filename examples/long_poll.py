"""Watch a Consul key with blocking queries, and print each value that it takes.

    python examples/long_poll.py http://127.0.0.1:8500 service/web/config

Consul holds each poll for up to five minutes. Connections here live for one, so that the watcher
follows a change of address, and yet no poll is cut: the pool closes a connection only between
loans.
"""

import logging
import random
import sys
from collections.abc import Iterator

import gevent

from greenpool.http import Client, RequestError

log = logging.getLogger("long_poll")


def watch(client: Client, key: str, wait: int = 300, pause: float = 1) -> Iterator[bytes | None]:
    """Give the key's value now and after each change. ``None`` means that it is not set."""
    index = 0
    last: object = object()
    while True:
        try:
            response = client.get(
                f"/v1/kv/{key}",
                params={"raw": "", "index": index, "wait": f"{wait}s"},
                timeout=wait * 17 / 16 + 10,  # Consul adds up to a sixteenth, at random
            )
            if response.status_code != 404:
                response.raise_for_status()
        except RequestError as error:
            log.warning("the poll failed: %s", error)
            gevent.sleep(random.uniform(pause, 2 * pause))
            continue
        latest = int(response.headers["X-Consul-Index"])
        index = 0 if latest < index else max(latest, 1)  # it falls after a restore from backup
        value = response.content if response.ok else None
        if value != last:
            last = value
            yield value


def main(url: str, key: str) -> None:
    with Client(url, max_lifetime=60) as client:
        for value in watch(client, key):
            print(value, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
