"""botocore's private names."""

from collections.abc import Iterator
from importlib import import_module

from greenpool.wire.private import Entry, PrivateNames


def _connections() -> Iterator[Entry]:
    module = import_module("botocore.awsrequest")
    if [(str(name), value) for name, value in module.HeadersDict(A="b")._dict.items()] != [
        ("A", "b")
    ]:
        yield "HeadersDict keeps its fields in another way"
    connection = module.AWSHTTPConnection("localhost")
    yield connection, "_response_received _is_100_continue_status _consume_headers"


#: For ``integrations/urllib3``.
CONNECTIONS = PrivateNames("botocore", _connections)
