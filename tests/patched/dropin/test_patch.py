"""Installing and undoing the patch, and the classes for explicit use."""

import pickle

import gevent
import pytest
import requests
import urllib3
from gevent.event import Event

import greenpool
from greenpool.integrations.requests import Adapter
from greenpool.integrations.urllib3 import (
    DropInOptions,
    Family,
    Patch,
    PoolManager,
    ProxyManager,
)
from tests.recorder import OK, Recorder
from tests.support import eventually


def test_patching_twice_is_harmless_and_one_undo_restores_everything():
    before = dict(vars(urllib3.HTTPConnectionPool)), dict(vars(requests.api))
    options = DropInOptions(name="legacy", read_timeout=9)
    patch = greenpool.patch_urllib3(**options)
    assert isinstance(patch, Patch) and patch.name == "legacy"
    assert greenpool.patch_urllib3() is greenpool.patch_urllib3(**options) is patch
    patch.undo()
    patch.undo()
    assert (dict(vars(urllib3.HTTPConnectionPool)), dict(vars(requests.api))) == before


def test_a_session_in_use_follows_the_patch_in_and_out():
    with Recorder() as server, requests.Session() as session:
        session.get(server.url)
        first = greenpool.patch_urllib3(name="first")
        session.get(server.url)
        second = greenpool.patch_urllib3(name="second")
        session.get(server.url)
        session.get(server.url)
        assert f"second ({server.url})" in second.describe()
        second.undo()
        session.get(server.url)
        assert server.connections == [1, 2, 3, 3, 4]
        assert (first.stats().borrows, second.stats().borrows) == (1, 2)
        eventually(lambda: server.open == 1)


def test_requests_in_flight_or_queued_survive_an_undo(patch):
    go = Event()
    with Recorder([go.wait, OK]) as server:
        pool = urllib3.connection_from_url(server.url, maxsize=1, block=True)
        jobs = [gevent.spawn(pool.request, "GET", "/") for _ in range(3)]
        eventually(lambda: server.requests and patch.stats().waiting == 2)
        patch.undo()
        go.set()
        assert [job.get().data for job in jobs] == [b"ok"] * 3
        assert pool.request("GET", "/").data == b"ok"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_sise": 1}, "did you mean 'max_size'"),
        ({"read_timeout": -1}, "read_timeout"),
        ({"shared_idle_timeout": "2"}, "shared_idle_timeout"),
        ({"min_idle": 1}, "min_idle"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(patch, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        greenpool.patch_urllib3(**options)
    assert greenpool.patch_urllib3() is patch


def test_the_listener_hears_of_real_connects_and_retire_all_replaces_them():
    events = []
    with greenpool.patch_urllib3(listener=events.append) as patch, Recorder() as server:
        requests.get(server.url)
        patch.retire_all()
        eventually(lambda: len(events) == 4)
    assert [event.kind for event in events] == ["borrowed", "connected", "restored", "retired"]
    assert {event.origin for event in events} == {server.url}


def test_explicit_managers_keep_their_own_options_and_figures(patch, nginx, tinyproxy, certs):
    direct = PoolManager(2, ca_certs=certs.ca, max_size=2, name="direct")
    proxied = ProxyManager(tinyproxy.url, ca_certs=certs.ca, max_size=2)
    for manager in (direct, proxied):
        jobs = [gevent.spawn(manager.request, "GET", nginx.https_h1_url) for _ in range(10)]
        assert [job.get().status for job in jobs] == [200] * 10
        assert (manager.stats().borrows, manager.stats().created) == (10, 2)
    assert isinstance(direct.family, Family) and isinstance(proxied, urllib3.ProxyManager)
    assert patch.stats().borrows == 0


def test_the_adapter_serves_direct_and_proxied_calls_and_can_be_pickled(nginx, tinyproxy, certs):
    session = requests.Session()
    session.mount("https://", Adapter(max_retries=2, max_size=3))
    session = pickle.loads(pickle.dumps(session))
    for proxies in ({}, {"https": tinyproxy.url}) * 2:
        assert session.get(nginx.https_h1_url, verify=certs.ca, proxies=proxies).ok
    adapter = session.get_adapter("https://")
    assert (adapter.stats().borrows, adapter.stats().created) == (4, 2)
    assert [pool.max_size for pool in adapter.family.pools()] == [3, 3]
    assert adapter.max_retries.total == 2
