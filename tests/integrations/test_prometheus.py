import gc
import os
import signal
import threading
import weakref
from collections import Counter
from wsgiref.util import setup_testing_defaults

import gevent
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from greenpool import BorrowTimeout, ConnectError, ConnectionPool, PoolFull, URIPool
from greenpool.balancing import EndpointHealth
from greenpool.http import Client
from greenpool.integrations._metrics.labels import MAX_NAMES, LabelLimits, count_endpoints
from greenpool.integrations.prometheus import PoolMetrics, endpoints
from greenpool.integrations.prometheus import metrics as metrics_module
from greenpool.testing import MockMaker, Soak
from tests.servers.gunicorn import Gunicorn
from tests.servers.replicas import Replicas
from tests.support import eventually, run_python


class Page:
    """A scrape, parsed."""

    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"greenpool_{name}" and labels.items() <= sample.labels.items()
        ]

    def __getitem__(self, name):
        return sum(self.values(name))

    @property
    def labels(self):
        return {(sample.labels["pool"], sample.labels["origin"]) for sample in self.samples}


def scrape(metrics):
    gevent.sleep(0)  # The listener hears of events when the hub next runs.
    environ, statuses = {}, []
    setup_testing_defaults(environ)
    body = b"".join(metrics.wsgi_app(environ, lambda status, _: statuses.append(status)))
    assert statuses == ["200 OK"]
    return Page(body.decode())


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def metrics(registry, monkeypatch):
    monkeypatch.setattr(metrics_module, "SAMPLE_INTERVAL", 0.02)
    return PoolMetrics(registry=registry, max_origins=3)


@pytest.fixture
def gauge(registry):
    """Reads the registry as any exporter would, without asking for a fresh sample."""
    labels = {"pool": "db", "origin": "mock://db"}
    return lambda name: registry.get_sample_value(f"greenpool_{name}", labels)


def make_pool(metrics, maker=None, **options):
    return URIPool("mock://db", maker or MockMaker(), name="db", listener=metrics, **options)


def use(pool, *uri):
    with pool.connection(*uri):
        pass


def test_a_scrape_agrees_with_the_pools_own_figures(metrics):
    with make_pool(metrics, max_size=4) as pool:
        tokens = [pool.borrow() for _ in range(3)]
        pool.restore(tokens[0])
        pool.discard(tokens[1])
        page = scrape(metrics)
        assert page.labels == {("db", "mock://db")}
        assert [page[name] for name in ("size", "max_size", "idle", "borrowed")] == [2, 4, 1, 1]
        assert page["borrows_total"] == page["wait_seconds_count"] == 3
        assert page["created_total"] == page["connect_seconds_count"] == 3
        assert page["hold_seconds_count"] == 2
        assert page.values("retired_total", reason="discarded") == [1]
        assert page.values("borrow_timeouts_total") == [0]
        pool.restore(tokens[2])


def test_each_histogram_has_its_own_time(metrics):
    with make_pool(metrics, MockMaker(connect_time=0.03)) as pool, pool.connection():
        gevent.sleep(0.06)
    page = scrape(metrics)
    assert page["wait_seconds_sum"] >= page["connect_seconds_sum"] > 0.02
    assert page["hold_seconds_sum"] > 0.05
    assert page.values("hold_seconds_bucket", le="0.025") == [0]


def test_callers_who_got_nothing_are_counted(metrics):
    with make_pool(metrics, max_size=1, max_waiters=1) as pool, pool.connection():
        with pytest.raises(BorrowTimeout):
            pool.borrow(timeout=0.03)
        waiter = gevent.spawn(pool.borrow)
        eventually(lambda: pool.stats().waiting)
        with pytest.raises(PoolFull):
            pool.borrow()
        waiter.kill()
        page = scrape(metrics)
    assert page["borrow_timeouts_total"] == page["rejected_total"] == page["borrows_total"] == 1
    assert page["wait_seconds_count"] == 2
    assert page["wait_seconds_sum"] > 0.02


def test_callers_who_are_passed_over_are_counted(metrics):
    overload = {"rate": 1000, "hold": 0.02, "deadline": 0.1, "max_size": 2, "duration": 30}
    soak = Soak(**overload, options={"listener": metrics})
    report = soak.run(lambda sample: sample.errors > 300 and soak.stop())
    assert scrape(metrics)["passed_over_total"] == report.stats.passed_over > 0


def test_a_late_connection_and_a_dropped_token_are_counted(metrics):
    maker = MockMaker()
    with make_pool(metrics, maker) as pool:
        pool.borrow()
        eventually(lambda: scrape(metrics)["reclaimed_total"] == 1)
        maker.connect_time = 0.05
        with pytest.raises(ConnectError):
            pool.borrow(connect_timeout=0.01)
        eventually(lambda: scrape(metrics)["late_closed_total"] == 1)
        assert scrape(metrics)["connect_failures_total"] == 1


def test_gauges_follow_a_pool_that_is_stuck_and_has_no_events(metrics, gauge):
    with make_pool(metrics, max_size=1) as pool, pool.connection():
        eventually(lambda: gauge("borrowed") == 1)
        waiters = [gevent.spawn(pool.borrow) for _ in range(5)]
        eventually(lambda: gauge("waiting") == 5)
        gevent.killall(waiters)
        eventually(lambda: gauge("waiting") == 0)


def test_gauges_outlive_the_thread_that_first_reported(metrics, gauge):
    def elsewhere():
        use(pool)
        gevent.sleep(0.001)
        gevent.get_hub().destroy(destroy_loop=True)

    with make_pool(metrics) as pool:
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        assert gauge("borrows_total") == 1
        with pool.connection():
            eventually(lambda: use(pool) or gauge("borrowed") == 1)


def test_pools_with_the_same_labels_add_up(metrics):
    with make_pool(metrics) as one, make_pool(metrics) as two, one.connection(), two.connection():
        assert scrape(metrics).values("borrowed") == [2]


def test_a_dropped_pool_is_collected_and_leaves_only_its_counters(metrics, gauge):
    pool = make_pool(metrics)
    use(pool)
    eventually(lambda: gauge("size") == 1)
    reference = weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None
    eventually(lambda: gauge("size") == gauge("max_size") == 0)
    assert gauge("borrows_total") == 1


@pytest.mark.parametrize(
    "uri",
    [
        "mock://app:hunter2@db/main",
        "mock://app:hun/ter?2@hunter2@db/main",
        "mock://db/main?password=hunter2",
        "mock://db/main?signature=hunter2",
        "mock://db/main#hunter2",
    ],
)
def test_no_secret_reaches_a_label(metrics, uri):
    maker = MockMaker(error=lambda: OSError(f"cannot reach {uri}"))
    with URIPool(uri, maker, listener=metrics) as pool, pytest.raises(ConnectError):
        pool.borrow()
    page = scrape(metrics)
    assert page.labels == {("", "mock://db/main")}
    assert "hunter2" not in page.text


def test_an_odd_name_cannot_spoil_the_scrape(metrics):
    with URIPool("mock://db", MockMaker(), name='"\n\udc80' + "x" * 9999, listener=metrics) as pool:
        use(pool)
    assert scrape(metrics).labels == {('"\n?' + "x" * 197, "mock://db")}


def test_origins_beyond_the_limit_share_a_series_and_crowd_out_no_other_pool(metrics):
    with ConnectionPool(MockMaker(), name="web", listener=metrics) as web, make_pool(metrics) as db:
        for number in range(40):
            use(web, f"mock://{number}")
        use(db)
        page = scrape(metrics)
    origins = ["mock://0", "mock://1", "mock://2", "(other)"]
    assert page.labels == {("db", "mock://db"), *(("web", origin) for origin in origins)}
    assert page.values("borrows_total", origin="(other)") == [37]
    assert page.values("size", origin="(other)") == [37]


def test_each_replicas_health_is_shown_until_it_changes(metrics):
    with Replicas(3) as replicas:
        addresses = [replica.address for replica in replicas]
        with Client("http://api.test", endpoints=addresses, listener=metrics) as client:
            for _ in range(6):
                client.get("/")
            assert scrape(metrics).values("endpoints", state="healthy") == [1, 1, 1]
            replicas[0].sicken("503")
            eventually(lambda: client.get("/").status_code and scrape(metrics)["ejections_total"])
            page = scrape(metrics)
    assert page.values("endpoints", endpoint=addresses[0]) == [1]
    assert page.values("endpoints", state="healthy", endpoint=addresses[0]) == []
    assert page.values("endpoints", state="healthy") == [1, 1]
    assert scrape(metrics).values("endpoints") == []


def test_of_many_endpoints_the_unhealthy_are_named():
    states = ["healthy"] * 99 + ["ejected"]
    found = [EndpointHealth(f"{n}:80", state, None, 0, 0, 0) for n, state in enumerate(states)]
    counts = count_endpoints(("web", "origin"), found)
    assert counts["web", "origin", "99:80", "ejected"] == 1
    assert counts["web", "origin", "(other)", "healthy"] == 50
    assert len(counts) == 51


def test_ever_new_addresses_fill_neither_a_workers_file_nor_a_scrape(registry, monkeypatch):
    monkeypatch.setattr(endpoints, "MAX_EVER", 10)
    gauge = endpoints.EndpointGauge(registry, in_files=True)
    for number in range(100):
        gauge.show(Counter([("", "", f"{number}:80", "healthy")]))
    gauge.show(Counter([("", "", "100:80", "healthy"), ("", "", "101:80", "ejected")]))
    (metric,) = registry.collect()
    assert len(metric.samples) == 7
    endpoints.drop_ended_series(metric)
    assert [sample.labels["endpoint"] for sample in metric.samples] == ["(other)", "101:80"]


def test_names_are_limited_too():
    limits = LabelLimits(1, None)
    labels = {limits.labels_for(f"tenant {number}", "db") for number in range(3 * MAX_NAMES)}
    assert len(labels) == MAX_NAMES + 1
    assert ("(other)", "(other)") in labels


def test_the_limit_holds_over_all_workers_past_and_present(tmp_path):
    claims = tmp_path / "claims"
    labels = [LabelLimits(2, claims).labels_for("web", origin)[1] for origin in "abcdabcd"]
    assert labels == ["a", "b", "(other)", "(other)"] * 2
    assert len(claims.read_text().splitlines()) == 4


def test_a_server_with_several_processes_and_no_directory_is_told_what_to_set(metrics):
    statuses = []
    body = metrics.wsgi_app({"wsgi.multiprocess": True}, lambda status, _: statuses.append(status))
    assert statuses == ["500 Internal Server Error"]
    assert b"PROMETHEUS_MULTIPROC_DIR" in b"".join(body)


def test_mistakes_in_setting_up_are_named(metrics, registry, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="share one PoolMetrics"):
        PoolMetrics(registry=registry)
    with pytest.raises(ValueError, match="max_origins"):
        PoolMetrics(max_origins=0)
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match="before prometheus_client is first imported"):
        PoolMetrics()
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with pytest.raises(AssertionError, match="missing', which is not a directory"):
        run_python("from greenpool.integrations.prometheus import PoolMetrics; PoolMetrics()")


APP = """
import os
from greenpool import URIPool
from greenpool.integrations.prometheus import PoolMetrics
from greenpool.testing.mocks import MockMaker
from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily

class Backlog:
    def collect(self):
        yield GaugeMetricFamily("backlog", "Jobs in the database.", value=7)

class Depth:
    def __init__(self, queue):
        self.queue = queue

    def describe(self):
        return []

    def collect(self):
        family = GaugeMetricFamily("depth", "Jobs in a queue.", labels=["queue"])
        family.add_metric([self.queue], 1)
        yield family

for collector in Backlog(), Depth("a"), Depth("b"):
    REGISTRY.register(collector)
metrics = PoolMetrics()
pool = URIPool("mock://db", MockMaker(), name="db", max_size=10_000, listener=metrics)
held = []

def app(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return metrics.wsgi_app(environ, start_response)
    held.append(pool.borrow())
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
"""


class Site(Gunicorn):
    stop_signal = signal.SIGINT

    def __init__(self, *flags):
        super().__init__("app:app", "--graceful-timeout=1", *flags)

    def prepare(self):
        super().prepare()
        self.write("app.py", APP)


@pytest.mark.parametrize("flags", [(), ("--preload",)], ids=["plain", "preload"])
def test_any_gunicorn_worker_reports_for_all_and_forgets_a_dead_ones_gauges(flags):
    def get(path):
        return client.get(path, headers={"Connection": "close"}).text

    def figures():
        page = Page(get("/metrics"))
        return page["borrows_total"], page["borrowed"], page["max_size"]

    with Site(*flags) as server, Client(f"http://{server.host}:{server.port}") as client:
        loans = [int(get("/"))]
        first = loans[0]
        os.kill(first, signal.SIGSTOP)  # so that the other worker must answer
        try:
            loans += [int(get("/")) for _ in range(3)]
        finally:
            os.kill(first, signal.SIGCONT)
        assert loans.count(first) == 1
        eventually(lambda: figures() == (4, 4, 20_000))
        page = get("/metrics")
        assert "\nbacklog 7.0\n" in page
        assert 'depth{queue="a"}' in page and 'depth{queue="b"}' in page
        assert "process_cpu" not in page
        assert [sample.value for sample in Page(get("/metrics?name[]=backlog")).samples] == [7]
        os.kill(first, signal.SIGKILL)
        eventually(lambda: figures() == (4, 3, 10_000))
        assert "Traceback" not in server.log()
