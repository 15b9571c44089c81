"""Balancing as users meet it, on real sockets."""

import runpy
from collections import Counter
from contextlib import suppress
from itertools import count

import gevent
import pytest
from gevent import socket
from gevent.event import Event

from greenpool import ConnectError, ConnectTimeout, URIPool
from greenpool.balancing import EndpointHealth, balancer, endpoint, judge, membership, routing
from greenpool.http import Client, RequestError
from greenpool.makers import Http2Maker, SocketMaker, Urllib3Maker, endpoints
from greenpool.testing import FaultProxy
from tests.servers.replicas import CONNECT_FAULTS, Replicas
from tests.support import ROOT, eventually


class Names:
    """A resolver that gives ``hosts`` for every name, starting one further on each time."""

    def __init__(self):
        self.hosts = []
        self.delay = 0
        self.turns = count()

    def getaddrinfo(self, *args, **kwargs):
        gevent.sleep(self.delay)
        if not self.hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        turn = next(self.turns) % len(self.hosts)
        return [
            (socket.AF_INET6 if ":" in host else socket.AF_INET, 1, 6, "", (host, 0))
            for host in self.hosts[turn:] + self.hosts[:turn]
        ]


@pytest.fixture
def names(monkeypatch):
    names = Names()
    monkeypatch.setattr(gevent.get_hub(), "resolver", names)
    return names


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0.1)
    monkeypatch.setattr(balancer, "PERSISTENCE", 0.3)
    monkeypatch.setattr(balancer, "REVIEW_INTERVAL", 0.05)
    monkeypatch.setattr(membership, "LINGER", 0.1)
    monkeypatch.setattr(endpoints, "DNS_INTERVAL", 0.05)
    monkeypatch.setattr(endpoints, "FUNCTION_INTERVAL", 0.05)
    monkeypatch.setattr(routing, "LOOKUP_LIMIT", 0.3)
    # A busy machine can hold any one replica up for a few milliseconds.
    monkeypatch.setattr(judge, "MARGIN", 0.05)


@pytest.fixture
def replicas(certs, names):
    with Replicas(3, certs.server_context()) as replicas:
        names.hosts = [replica.host for replica in replicas]
        yield replicas


@pytest.fixture
def new_client(replicas, certs, cleanup):
    def new_client(**options):
        url = f"https://localhost:{replicas.port}"
        return cleanup.enter_context(Client(url, verify=certs.ca, trust_env=False, **options))

    return new_client


def health(client):
    [pool] = client.pool.pools()
    return {each.address: each for each in pool.endpoints()}


def peers(client, calls):
    """Return how many calls each address answered well. Failures are under ``None``."""
    seen = Counter()
    for _ in range(calls):
        try:
            response = client.get("/")
            seen[response.peer if response.ok else None] += 1
        except RequestError:
            seen[None] += 1
    return seen


def until_used(client, replicas):
    eventually(lambda: set(peers(client, 12)) == {replica.address for replica in replicas})


def test_one_callers_calls_are_even_over_one_connection_each(new_client, replicas):
    until_used(client := new_client(), replicas)
    assert sorted(peers(client, 300).values()) == pytest.approx([100] * 3, abs=2)
    assert [replica.accepted for replica in replicas] == [1, 1, 1]


def test_a_single_call_opens_a_single_connection(new_client, replicas):
    new_client().get("/")
    gevent.sleep(0.05)
    assert sum(replica.accepted for replica in replicas) <= 2  # a slow connect may get a second


def test_the_cap_spans_the_endpoints(new_client, replicas):
    client = new_client(max_size=4)
    gevent.joinall([gevent.spawn(peers, client, 10) for _ in range(20)], raise_error=True)
    assert sorted(replica.accepted for replica in replicas) == [1, 1, 2]


@pytest.mark.parametrize("fault", ["503", "close", "hang"])
def test_a_sick_replica_costs_a_few_calls_and_comes_back(new_client, replicas, fault, caplog):
    events = []
    until_used(client := new_client(listener=events.append), replicas)
    peers(client, 300)
    sick = replicas[0]
    sick.sicken(fault)
    failed = 0
    while health(client)[sick.address].state != "ejected":
        with suppress(RequestError):
            failed += 1
            failed -= client.get("/", timeout=0.2).ok
            gevent.sleep(0.001)
        assert failed <= 6
    assert sick.address not in peers(client, 100)
    assert f"{sick.address}: ejected (failing)" in client.pool.describe()
    assert f"ejected {sick.address}: failing" in caplog.text
    sick.heal()
    eventually(lambda: peers(client, 50) and health(client)[sick.address].state == "healthy")
    eventually(lambda: any(event.kind == "readmitted" for event in events))
    news = [(e.kind, e.peer, e.reason) for e in events if e.kind in ("ejected", "readmitted")]
    assert news == [("ejected", sick.address, "failing"), ("readmitted", sick.address, None)]


def test_a_slow_replica_is_ejected_and_its_calls_run_to_their_ends(new_client, replicas):
    until_used(client := new_client(), replicas)
    peers(client, 300)
    replicas[0].delay = lambda: 0.3
    calls = []

    def is_ejected():
        calls.append(gevent.spawn(peers, client, 1))
        return health(client)[replicas[0].address].reason == "slow"

    eventually(is_ejected)
    assert None not in sum((call.get() for call in calls), Counter())


def test_quick_errors_do_not_make_healthy_replicas_look_slow(new_client, replicas, caplog):
    replicas[0].sicken("500")
    replicas[1].delay = lambda: 0.1
    client = new_client(endpoints=[replica.address for replica in replicas[:2]])
    gevent.joinall([gevent.spawn(peers, client, 16) for _ in range(5)], raise_error=True)
    assert "ejected" not in caplog.text


@pytest.mark.parametrize("fault", CONNECT_FAULTS)
@pytest.mark.parametrize("sick", [1, 2])
def test_no_caller_meets_a_replica_that_cannot_be_reached(new_client, replicas, fault, sick):
    for replica in replicas[:sick]:
        replica.sicken(fault)
    calls = [gevent.spawn(new_client(connect_timeout=60).post, "/", timeout=10) for _ in range(3)]
    assert all(call.get().ok for call in calls)
    client = new_client(connect_timeout=0.6)
    assert None not in peers(client, 50)
    for replica in replicas:
        replica.heal()
    until_used(client, replicas)


@pytest.mark.parametrize("fault", CONNECT_FAULTS)
def test_when_none_can_be_reached_the_error_names_one(new_client, replicas, fault):
    for replica in replicas:
        replica.sicken(fault)
    with pytest.raises(RequestError, match=rf"127\.0\.0\.1\d:{replicas.port}"):
        new_client(connect_timeout=0.3).get("/")
    assert sum(replica.accepted for replica in replicas) <= 5


def test_one_address_that_listens_is_found_among_many(new_client, replicas, names):
    names.hosts = [replicas[0].host, *(f"127.0.0.{number}" for number in range(100, 120))]
    for _ in range(5):
        assert new_client().get("/").peer == replicas[0].address


def test_testing_a_dead_address_opens_no_connection_to_another(new_client, replicas, names):
    names.hosts = [replicas[0].host, "127.0.0.100", "127.0.0.101"]
    client = new_client()
    assert peers(client, 20) == {replicas[0].address: 20}
    before = replicas[0].accepted
    eventually(lambda: client.get("/").ok and client.pool.stats().connect_failures >= 4)
    assert replicas[0].accepted <= before + 2  # each may have had its first try since


def test_a_borrower_can_avoid_the_endpoint_that_failed_it(replicas):
    maker = SocketMaker(endpoints=[replica.address for replica in replicas[:2]])
    for max_size in (1, 10):
        with URIPool("tcp://a.test:1", maker, max_size=max_size) as pool:
            last = None
            for _ in range(10):
                with pool.borrow(avoid=last) as token:
                    assert last is None or token.connection.peer != last
                    last = token.connection.peer


def test_with_nowhere_else_to_go_the_same_endpoint_serves(replicas):
    for others in ([], ["127.0.0.1:1"]):
        maker = SocketMaker(endpoints=[replicas[0].address, *others])
        with URIPool("tcp://a.test:1", maker) as pool:
            with pool.borrow() as first:
                pass
            with pool.borrow(avoid=first.connection.peer, timeout=5) as second:
                assert second.connection.peer == replicas[0].address


def test_traffic_follows_dns_with_no_failed_call(new_client, replicas, names):
    names.hosts = [replicas[0].host]
    client = new_client(idle_timeout=0.4)  # which makes the pool's rounds frequent
    until_used(client, replicas[:1])
    assert health(client) == {}
    for members in (replicas[:2], replicas[1:], replicas[2:]):
        names.hosts = [replica.host for replica in members]
        until_used(client, members)
    eventually(lambda: not (replicas[0].open or replicas[1].open))


@pytest.mark.parametrize("mishap", [list, lambda: 1 / 0, lambda: ["a b"], Event().wait])
def test_when_the_function_goes_wrong_the_last_list_stays(new_client, replicas, mishap, caplog):
    answer = lambda: [replica.address for replica in replicas[:2]]  # noqa: E731
    until_used(client := new_client(endpoints=lambda origin: answer()), replicas[:2])
    answer = mishap
    eventually(lambda: peers(client, 10) and "last list of endpoints stays" in caplog.text)
    until_used(client, replicas[:2])
    answer = lambda: [replicas[2].address]  # noqa: E731
    until_used(client, replicas[2:])


def test_a_function_that_fails_from_the_start_is_the_cause():
    pool = URIPool("tcp://a.test:1", SocketMaker(endpoints=lambda origin: ["a b"]))
    with pool, pytest.raises(ConnectError, match="the endpoint 'a b' is not"):
        pool.borrow()


def test_a_function_that_needs_its_own_origin_first_is_told_so(new_client):
    client = new_client(endpoints=lambda origin: client.get("/").json(), connect_timeout=0.4)
    with pytest.raises(RequestError):
        client.get("/")
    assert "function needs https://localhost" in client.pool.describe()
    eventually(lambda: not (client.pool.stats().connecting or client.pool.stats().waiting))


def test_a_function_may_ask_a_replica_for_the_rest(new_client, replicas):
    def find(origin):
        if not replicas[0].requests:
            return [(replicas[0].host, str(replicas.port))]
        client.get("/members").raise_for_status()
        return [replica.address for replica in replicas]

    until_used(client := new_client(endpoints=find, idle_timeout=0.4), replicas)


def test_an_origin_that_is_not_in_use_is_not_looked_up(new_client, replicas, names):
    until_used(client := new_client(connect_timeout=0.4), replicas)
    [pool] = client.pool.pools()
    eventually(lambda: pool._coordinator.schedule.awake_on is None)
    gevent.sleep(0.01)
    before = next(names.turns)
    gevent.sleep(0.3)
    assert next(names.turns) == before + 1


def test_a_name_in_two_families_is_one_endpoint(new_client, replicas, names, caplog):
    names.hosts = ["::1", replicas[0].host]
    client = new_client()
    assert peers(client, 20) == {replicas[0].address: 20}
    assert (health(client), replicas[0].accepted, caplog.text) == ({}, 1, "")


def test_a_slow_lookup_has_more_time_than_a_connect_but_not_for_ever(replicas, names):
    names.delay = 0.6
    with URIPool(f"tcp://slow.test:{replicas.port}", SocketMaker(), connect_timeout=0.5) as pool:
        pool.warm()
    names.delay = 1
    pool = URIPool(f"tcp://dead.test:{replicas.port}", SocketMaker(), connect_timeout=0.05)
    with pool, pytest.raises(ConnectTimeout):
        pool.warm()


def test_a_load_test_spreads_its_users_and_sees_the_sick_server(new_client, replicas):
    replicas[0].sicken("503")
    replicas[1].sicken("refuse")
    first_calls = sum((peers(new_client(load_test=True), 1) for _ in range(6)), Counter())
    assert first_calls == {None: 4, replicas[2].address: 2}
    assert (replicas[0].accepted, replicas[2].accepted) == (2, 2)


def test_sockets_are_balanced_and_a_callers_own_errors_count_for_nothing(names):
    def call(fail):
        with suppress(ConnectionError, KeyError), pool.connection() as sock:
            sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
            if not sock.recv(1000):
                raise ConnectionError
            if fail and sock.getpeername()[0] == replicas[1].host:
                raise KeyError

    with Replicas(3) as replicas:
        names.hosts = [replica.host for replica in replicas]
        with URIPool(f"tcp://a.test:{replicas.port}", SocketMaker()) as pool:
            for _ in range(200):
                call(fail=True)
            replicas[0].sicken("close")
            eventually(lambda: call(False) or "ejected" in pool.describe())
            sick, *others = sorted(pool.endpoints(), key=lambda each: each.address)
    assert isinstance(sick, EndpointHealth)
    assert (sick.state, sick.connections) == ("ejected", 0)
    assert [(each.state, each.failures) for each in others] == [("healthy", 0)] * 2


@pytest.mark.parametrize("maker", [Urllib3Maker, Http2Maker])
def test_the_http_makers_spread_calls_and_leave_a_replica_that_hangs(maker, nginx, certs):
    def peer():
        with pool.borrow() as token:
            token.raw.request("GET", "/echo-uri/a")
            assert token.raw.getresponse().data == b"/echo-uri/a"
            return token.connection.peer

    with FaultProxy(nginx.host, nginx.https_port) as twin:
        both = [(nginx.host, nginx.https_port), (twin.host, twin.port)]
        with URIPool("https://localhost", maker(endpoints=both, verify=certs.ca)) as pool:
            eventually(lambda: len({peer() for _ in range(4)}) == 2)
            assert sorted(Counter(peer() for _ in range(40)).values()) in ([20, 20], [19, 21])
            assert pool.stats().created == 2
            twin.silence()
            before = pool.endpoints()[1].calls
            for _ in range(60):
                with gevent.Timeout(0.1, False):
                    peer()
            assert pool.endpoints()[1].calls - before <= 12  # of its 30


def test_the_example_shows_a_share_falling(capsys):
    runpy.run_path(str(ROOT / "examples" / "replicas.py"))["main"](0.15)
    shares = [float(line[14:21]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert shares[0] > 20
    assert shares[2] < 5
