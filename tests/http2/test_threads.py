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


CLOSED_WHILE_AT_REST = """
    import sys
    import gevent
    gevent.config.loop = sys.argv[1]
    import os, threading
    from greenpool.http import Client

    def call():
        versions.append(client.get("/").http_version)
        called.set()
        closed.wait()
        if sys.argv[4] == "destroyed":  # as gevent's own workers do
            gevent.get_hub().destroy(destroy_loop=True)

    client, versions = Client(sys.argv[2], http2=True, verify=sys.argv[3]), []
    called, closed = threading.Event(), threading.Event()
    gevent.sleep(0.001)
    before = len(os.listdir("/dev/fd"))
    (thread := threading.Thread(target=call)).start()
    called.wait()
    client.close()
    closed.set()
    thread.join()
    assert versions == ["HTTP/2"]
    assert len(os.listdir("/dev/fd")) == before
"""


@pytest.mark.parametrize("hub", ["kept", "destroyed"])
@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_a_close_that_was_left_for_a_thread_is_done_though_it_ends(nginx, certs, loop, hub):
    run_python(CLOSED_WHILE_AT_REST, loop, nginx.https_url, certs.ca, hub)
