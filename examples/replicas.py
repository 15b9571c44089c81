"""Call three local replicas, and print their shares as one of them falls sick and heals.

    python examples/replicas.py

The client is told nothing but the three addresses.
"""

from collections import Counter
from time import monotonic

import gevent
from gevent.pywsgi import WSGIServer

from greenpool.http import Client


class Replica:
    def __init__(self) -> None:
        self.sick = False
        self.server = WSGIServer(("127.0.0.1", 0), self.answer, log=None)
        self.server.start()
        self.address = f"127.0.0.1:{self.server.server_port}"

    def answer(self, environ, start_response):
        start_response("503 Service Unavailable" if self.sick else "200 OK", [])
        return []


def call_for(seconds: float, client: Client) -> tuple[Counter, int]:
    """Return how many calls each address answered, and how many failed."""
    answered, failed = Counter(), 0
    end = monotonic() + seconds
    while monotonic() < end:
        response = client.get("/")
        answered[response.peer] += 1
        failed += not response.ok
        gevent.sleep(0.001)
    return answered, failed


def main(seconds: float = 1) -> None:
    replicas = [Replica() for _ in range(3)]
    addresses = [replica.address for replica in replicas]
    print(f"{'The first is':<14}{'first':>8}{'second':>8}{'third':>8}  failed calls")
    with Client("http://orders.internal", endpoints=addresses, trust_env=False) as client:
        for state in ["well"] + ["sick"] * 2 + ["well again"] * 4:
            replicas[0].sick = state == "sick"
            answered, failed = call_for(seconds, client)
            shares = "".join(f"{answered[each] / answered.total():8.1%}" for each in addresses)
            print(f"{state:<14}{shares}  {failed} of {answered.total()}", flush=True)
    for replica in replicas:
        replica.server.stop()


if __name__ == "__main__":
    main()
