"""botocore's private names."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    connection = import_module("botocore.awsrequest").AWSHTTPConnection("localhost")
    yield connection, "_response_received _is_100_continue_status _consume_headers"


#: For ``integrations/urllib3/connections.py``.
CONNECTIONS = PrivateNames("botocore", _connections)
