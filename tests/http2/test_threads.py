import pytest

from tests.support import run_python

SCRIPT = """
    import sys
    import gevent
    gevent.config.loop = sys.argv[1]
    import gc, os, threading, time
    from greenpool.http import Client

    def call(number):
        response = client.get("/files/10m" if number % 2 else "/", stream=True)
        versions.append(response.http_version)  # every other thread leaves a stream open

    def left():
        gevent.sleep(0.01)
        gc.collect()
        kinds = [type(each).__name__ for each in gc.get_objects()]
        return len(os.listdir("/dev/fd")), *map(kinds.count, ["Session", "Pump", "Hub"])

    client, versions = Client(sys.argv[2], http2=True, verify=sys.argv[3], max_size=2), []
    before = left()
    for number in range(12):
        (thread := threading.Thread(target=call, args=[number])).start()
        thread.join()
    deadline = time.monotonic() + 10
    while (after := left()) != before and time.monotonic() < deadline:
        pass
    assert versions == ["HTTP/2"] * 12
    assert after == before, (before, after)
    assert client.pool.stats().size == 0
"""


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_a_thread_that_ends_leaves_no_connection_behind(nginx, certs, loop):
    run_python(SCRIPT, loop, nginx.https_url, certs.ca)
