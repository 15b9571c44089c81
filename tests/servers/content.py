"""What the HTTP servers serve, so that tests and benchmarks can check every reply."""

import functools
import json
import random

SMALL_BODY = b'{"message":"Hello, World!"}'
LARGE_JSON = json.dumps([{"id": n, "name": f"item {n}"} for n in range(2000)]).encode()
MANY_HEADERS = {f"X-Header-{n}": f"value-{n}" for n in range(30)}
FILE_SIZES = {"64k": 64 << 10, "1m": 1 << 20, "10m": 10 << 20}


@functools.cache
def file_content(name):
    """The bytes of ``/files/<name>``."""
    return random.Random(name).randbytes(FILE_SIZES[name])


def write_files(root):
    (root / "files").mkdir(parents=True)
    for name in FILE_SIZES:
        (root / "files" / name).write_bytes(file_content(name))
