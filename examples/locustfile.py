"""A load test for any HTTP server of your own.

    locust -f examples/locustfile.py --host http://127.0.0.1:8000 --headless -u 50 -r 50 -t 30s

Add ``--processes 4`` to use four cores. It needs the ``locust`` extra.
"""

import random

from locust import between, task

from greenpool.integrations.locust import GreenpoolUser


class Visitor(GreenpoolUser):
    """Has its own cookies and connections, as a browser does."""

    weight = 3
    wait_time = between(0.1, 0.5)

    @task(3)
    def browse(self):
        self.client.get("/", params={"page": random.randint(1, 100)}, name="/?page=[n]")

    @task
    def check_the_front_page(self):
        with self.client.get("/", catch_response=True) as response:
            if response.ok and not response.content:
                response.failure("the page is empty")


class Service(GreenpoolUser):
    """Shares a few connections with the others of its kind, as a backend's requests do."""

    wait_time = between(0.05, 0.1)
    shared_pool = 4
    network_timeout = 5

    @task
    def call(self):
        self.client.get("/", headers={"X-Request-Id": f"{random.getrandbits(64):x}"}, name="call")
