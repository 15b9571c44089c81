"""The drop-in where the process is not patched, is patched late, or is watched by other tools."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import gevent
import pytest
import requests
import urllib3
from urllib3.exceptions import ConnectTimeoutError, NewConnectionError

import greenpool
from greenpool.integrations.requests import Adapter
from greenpool.integrations.urllib3 import PoolManager
from tests.recorder import OK, Recorder, reply
from tests.servers.content import file_content
from tests.servers.process import free_port
from tests.support import eventually, open_descriptors, run_python


@pytest.mark.parametrize("body", [None, [b"x"]], ids=["plain", "framed by urllib3"])
def test_slow_tls_calls_overlap_in_a_process_that_is_never_patched(certs, body):
    def answer(request):
        eventually(lambda: len(server.requests) == 2)
        return OK

    with Recorder(answer, certs.server_context()) as server:
        manager = PoolManager(ca_certs=certs.ca, timeout=20, retries=False)
        jobs = [gevent.spawn(manager.request, "POST", server.url, body=body) for _ in range(2)]
        assert [job.get().data for job in jobs] == [b"ok"] * 2


def test_a_stalled_connect_holds_up_nobody_in_a_process_that_is_never_patched():
    manager = PoolManager(retries=False)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):  # fills the backlog
            url = f"http://localhost:{port}"
            job = gevent.spawn(manager.request, "GET", url, timeout=20)
            eventually(lambda: manager.stats().borrowed or job.dead)
            with pytest.raises(ConnectTimeoutError, match="timed out"):
                manager.request("GET", f"http://127.0.0.1:{port}", timeout=0.05)
            assert not job.dead
            job.kill()
    with pytest.raises(NewConnectionError, match="refused"):
        manager.request("GET", f"http://127.0.0.1:{free_port()}")
    assert manager.stats().borrowed == 0


def test_a_replaced_resolver_is_obeyed_in_a_process_that_is_never_patched(nginx, monkeypatch):
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args: real("127.0.0.1", *args))
    assert PoolManager().request("GET", nginx.url.replace("127.0.0.1", "localhost")).status == 200
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: [])
    with pytest.raises(NewConnectionError, match="empty list"):
        PoolManager(retries=False).request("GET", nginx.url)


def on_a_new_thread(function, *args, **named):
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(function, *args, **named)
        eventually(future.done)
    return future.result()


@pytest.mark.parametrize("interface", ["Session", "requests.get", "Adapter"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_short_lived_threads_share_a_connection_and_leave_nothing(nginx, certs, interface, scheme):
    def serial():
        return on_a_new_thread(get, f"{url}/connection", verify=certs.ca).text

    url = nginx.url if scheme == "http" else nginx.https_h1_url
    with requests.Session() as session, ExitStack() as cleanup:
        if interface == "Adapter":
            session.mount(url, Adapter())
        else:
            cleanup.enter_context(greenpool.patch_urllib3(shared_idle_timeout=40))
        get = requests.get if interface == "requests.get" else session.get
        first, before = serial(), open_descriptors()
        assert {serial() for _ in range(20)} == {first}
        eventually(lambda: open_descriptors() <= before)


def test_threads_that_only_read_a_response_leave_nothing():
    turns = []
    steps = [reply(b"x" * 10)[:-10]]
    for number in range(10):
        steps += [partial(eventually, lambda number=number: len(turns) > number), b"x"]
    with Recorder(steps) as server, PoolManager() as manager:
        response = manager.request("GET", server.url, preload_content=False)
        before = open_descriptors()
        for _ in range(10):
            gevent.spawn_later(0.01, turns.append, True)
            assert on_a_new_thread(response.read1, 1) == b"x"
        eventually(lambda: open_descriptors() <= before)


def test_a_failure_on_greenpool_adds_no_slot_to_the_stock_queue(nginx):
    pool = urllib3.connection_from_url(nginx.url, maxsize=1, block=True, retries=False)
    held = pool.urlopen("GET", "/", preload_content=False)
    with greenpool.patch_urllib3():
        pooled = pool.urlopen("GET", "/", preload_content=False)
        with pytest.raises(ConnectTimeoutError) as caught:
            pool.urlopen("GET", "/", timeout=0.01)
        assert held.read() == pooled.read()
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


def test_bare_calls_to_many_origins_keep_within_the_limit_on_descriptors(nginx):
    script = """
        from gevent import monkey; monkey.patch_all()
        import contextlib, os, resource, sys, greenpool, requests

        def visit(number):  # each login has a pool of its own, as each origin would
            proxy = sys.argv[1].replace("//", f"//user{number}:x@")
            return requests.get(sys.argv[1], proxies={"http": proxy}).status_code

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        patch = greenpool.patch_urllib3(shared_idle_timeout=40)
        print(*{visit(number) for number in range(200)}, 20 < patch.stats().idle < 100)
        with contextlib.suppress(OSError):
            while True:
                os.dup(1)
        print(visit(200))
    """
    assert run_python(script, nginx.url).split() == ["200", "True", "200"]


@pytest.mark.parametrize(
    "headers", [{}, {"Upgrade": "other"}], ids=["direct", "through http.client"]
)
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_a_response_can_be_read_after_its_thread_has_ended(certs, headers, secure):
    def start():
        return manager.request("GET", server.url, headers=headers, preload_content=False)

    begun = []
    steps = [OK[:-1], lambda: eventually(lambda: begun), OK[-1:]]
    with Recorder(steps, certs.server_context() if secure else None) as server:
        manager = PoolManager(ca_certs=certs.ca, timeout=20, maxsize=1, block=True)
        response = on_a_new_thread(start)
        begun.append(True)
        assert response.read() == b"ok"
        assert start().read() == b"ok"


def test_a_response_dropped_by_a_thread_that_then_idles_gives_its_slot_back(nginx):
    def drop():
        return manager.request("GET", f"{nginx.url}/files/10m", preload_content=False).status

    manager = PoolManager(maxsize=1, block=True)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(drop).result() == 200
        assert manager.request("GET", nginx.url, pool_timeout=20).status == 200


def test_boto3_works_over_tls_when_it_is_imported_before_gevent_patches(nginx, certs):
    script = """
        import os, sys
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
        import boto3, greenpool

        patch = greenpool.patch_urllib3()
        session = boto3.Session("dummy", "dummy", region_name="us-east-1")
        early = session.client("s3", endpoint_url=sys.argv[1], verify=sys.argv[2])
        from gevent import monkey; monkey.patch_all()
        late = session.client("s3", endpoint_url=sys.argv[1], verify=sys.argv[2])
        for s3 in (early, late):
            print(len(s3.get_object(Bucket="files", Key="64k")["Body"].read()))
        print(patch.stats().created)
    """
    assert run_python(script, nginx.https_h1_url, certs.ca).split() == ["65536", "65536", "2"]


def test_native_threads_share_a_manager_under_its_cap(nginx):
    def fetch(number):
        assert manager.stats().size <= 2
        if number % 10:
            return manager.request("GET", f"{nginx.url}/echo-uri/{number}").data
        return manager.request("GET", f"{nginx.url}/files/64k").data

    manager = PoolManager(maxsize=2, block=True)
    with ThreadPoolExecutor(4) as threads:
        for number, data in enumerate(threads.map(fetch, range(100))):
            assert data == (b"/echo-uri/%d" % number if number % 10 else file_content("64k"))


@pytest.mark.parametrize(
    "manager",
    [
        "greenpool.patch_urllib3() and urllib3.PoolManager()",
        "greenpool.integrations.urllib3.PoolManager()",
        "greenpool.integrations.requests.Adapter().poolmanager",
    ],
    ids=["patch", "manager", "adapter"],
)
def test_a_manager_from_before_gevent_patched_makes_one_pool_for_a_burst(manager):
    script = f"""
        import gevent.monkey, greenpool.integrations.requests, urllib3
        manager = {manager}
        gevent.monkey.patch_all()
        jobs = [gevent.spawn(manager.connection_from_url, "http://localhost") for _ in range(5)]
        print(len({{job.get() for job in jobs}}))
    """
    assert run_python(script).split() == ["1"]


STEPS = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "import": "import requests, urllib3; session = requests.Session()",
    "greenpool": "import greenpool; patch = greenpool.patch_urllib3()",
}


@pytest.mark.parametrize(
    "order", ["gevent greenpool import", "import greenpool gevent", "import gevent greenpool"]
)
def test_the_order_of_patching_and_importing_does_not_matter(order, certs):
    def answer(request):
        wave = -(-len(server.requests) // 4) * 4
        eventually(lambda: len(server.requests) >= wave, 60)
        return OK

    script = [
        "import sys",
        *map(STEPS.get, order.split()),
        "import gevent",
        "for _ in range(2):",
        "    calls = [session.get, requests.get] * 2",
        "    jobs = [gevent.spawn(get, sys.argv[1], verify=sys.argv[2]) for get in calls]",
        "    print(*(job.get().text for job in jobs))",
        "print(patch.stats().borrows)",
        "gevent.wait()",
    ]
    with Recorder(answer, certs.server_context()) as server:
        output = run_python("\n".join(script), server.url, certs.ca)
    assert output.split() == ["ok"] * 8 + ["8"]


@pytest.mark.parametrize(
    "change",
    [
        "del urllib3.HTTPConnectionPool._raise_timeout",
        "init = urllib3.HTTPResponse.__init__; urllib3.HTTPResponse.__init__ ="
        " lambda self, **named: init(self, **named) or setattr(self, '_trailers', [])",
    ],
    ids=["a name has gone", "a field is new"],
)
def test_an_unknown_urllib3_draws_one_warning_and_runs_on_stock_code(change, nginx):
    script = f"""
        import sys, warnings, requests, urllib3
        {change}
        import greenpool.integrations.requests
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            patch = greenpool.patch_urllib3()
            manager = greenpool.integrations.urllib3.PoolManager()
            print(requests.get(sys.argv[1]).status_code, manager.request("GET", sys.argv[1]).status)
        print(patch.stats().borrows, manager.stats().borrows)
        [warning] = caught
        print(warning.message)
    """
    output = run_python(script, nginx.url)
    assert output.startswith("200 200\n0 0\ngreenpool does not support this release of urllib3")
