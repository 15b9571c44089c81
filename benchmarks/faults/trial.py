"""One fault against one client, in a monkey-patched process with an nginx of its own."""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import json
import logging
import sys
from functools import partial

from benchmarks.faults.clients import CLIENTS
from benchmarks.faults.scenarios import SCENARIOS
from tests.servers import Certificates, Nginx

if __name__ == "__main__":
    fault, client, option = sys.argv[1:]
    logging.disable(logging.WARNING)
    with Certificates() as certs, Nginx(certs) as server:
        connect = partial(CLIENTS[client], ca=certs.ca, option=option)
        print(json.dumps(SCENARIOS[fault](connect, server)), flush=True)
