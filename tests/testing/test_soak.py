"""A sound pool passes a soak, and the report says what happened."""

import math
import random
from dataclasses import asdict
from time import monotonic

import gevent
import pytest

from greenpool.makers import SocketMaker
from greenpool.testing import Finding, MockConnection, MockMaker, Report, Sample, Soak
from greenpool.testing.report import Timeline, Waits, fairness
from greenpool.testing.watched import WatchedMaker
from tests.support import eventually, open_descriptors

BRISK = {"borrowers": 20, "max_size": 4, "start_jitter": 0, "pause": 0, "duration": 30, "seed": 1}


def soak_until(enough, *args, **settings):
    """The length is set by the work done, so that a slow machine tests no less."""
    soak = Soak(*args, **BRISK | settings)
    return soak.run(lambda sample: enough(sample) and soak.stop())


def borrows(count):
    return lambda sample: sample.borrows >= count


@pytest.mark.parametrize("multiplexed", [False, True])
@pytest.mark.parametrize("trouble", [{}, {"close_rate": 0.05}, {"fail_rate": 0.3}])
def test_a_sound_pool_passes_under_kills_discards_and_expiry(trouble, multiplexed):
    maker = MockMaker(multiplexed=multiplexed, connect_time=0.001, seed=1, **trouble)
    report = soak_until(borrows(200), maker, kill_rate=0.3, discard_rate=0.1, max_lifetime=0.1)
    assert report.violations == {}
    assert report.ok
    assert report.kills > 0
    assert report.discards > 0
    assert 0 < report.completed < report.borrows == report.stats.borrows
    assert report.stats.created > 1
    assert {connection.closes for connection in maker.connections} == {1}


@pytest.mark.parametrize("trouble", [{"discard_rate": 0.05}, {"max_lifetime": 0.02}])
def test_a_waiter_whose_shared_connection_retires_as_it_wakes_was_not_overtaken(trouble, request):
    interval = gevent.getswitchinterval()
    request.addfinalizer(lambda: gevent.setswitchinterval(interval))
    gevent.setswitchinterval(1e-6)  # so that timers run between a grant and its wake-up
    maker = MockMaker(max_borrowers=20, connect_time=0.001)
    rush = {"borrowers": 200, "max_size": 8, "hold": 0, "hold_jitter": 0.002}
    assert soak_until(borrows(5000), maker, **rush, **trouble).violations == {}


def test_late_connections_are_counted():
    times = iter([0.15, 0.15])
    maker = MockMaker(connect_time=lambda: next(times, 0))
    report = soak_until(borrows(50), maker, connect_timeout=0.1)
    assert report.ok
    assert report.late_closed >= 2


@pytest.mark.parametrize(("multiplexed", "loans", "size"), [(False, 4, 4), (True, 20, 1)])
def test_a_connection_class_can_stand_for_a_maker(multiplexed, loans, size):
    report = soak_until(borrows(loans), MockConnection, multiplexed=multiplexed, hold=60)
    assert (report.timeline[-1].borrowed, report.timeline[-1].size) == (loans, size)


def test_a_real_maker_is_soaked_and_leaves_no_descriptor(redis):
    def ping(sock):
        sock.sendall(b"PING\r\n")
        assert sock.recv(64) == b"+PONG\r\n"

    baseline = open_descriptors()
    report = soak_until(borrows(100), SocketMaker(), redis.uri, use=ping, kill_rate=0.2)
    assert report.ok
    assert report.origin == redis.uri
    eventually(lambda: open_descriptors() <= baseline)


def test_errors_are_counted_by_kind_and_are_no_violation():
    problems = [OSError("first"), OSError("second"), KeyError("third")]

    def use(raw):
        if problems:
            raise problems.pop(0)

    report = soak_until(borrows(50), use=use)
    assert report.errors == {"OSError": Finding(2, "first"), "KeyError": Finding(1, "'third'")}
    assert report.ok
    assert "2 x OSError; first: first" in str(report)


def test_a_soak_in_which_no_loan_completes_does_not_pass():
    report = soak_until(lambda sample: sample.errors, MockMaker(error=ConnectionRefusedError))
    assert list(report.errors) == ["ConnectError"]
    assert not report.violations
    assert not report.ok
    assert str(report).endswith("INCONCLUSIVE: no loan completed")


def test_the_report_has_waits_fairness_and_a_timeline():
    report = soak_until(borrows(100), hold=0.01, pause_jitter=0)
    assert isinstance(report, Report)
    assert 0.01 < report.waits["p50"] <= report.waits["p99"] <= report.waits["max"]
    assert 0.9 < report.fairness <= 1
    assert max(sample.size for sample in report.timeline) == 4
    assert max(sample.waiting for sample in report.timeline) > 0
    assert asdict(report)["stats"]["closed"] == report.stats.created >= 4
    assert report.stopped_early
    assert str(report).endswith("PASSED")


def test_arrivals_keep_coming_while_earlier_calls_wait():
    report = soak_until(lambda sample: sample.waiting > 50, rate=1000, hold=60)
    assert report.calls > 50 + report.borrows
    assert report.violations == {}
    assert report.fairness is None


def test_goodput_counts_only_the_calls_that_met_their_deadline():
    slow = iter(range(5))
    report = soak_until(
        lambda sample: sample.errors >= 5 and sample.completed >= 20,
        use=lambda raw: gevent.sleep(60 if next(slow, None) is not None else 0),
        rate=200,
        deadline=0.3,
        max_size=100,
    )
    assert report.errors["missed deadline"].first == "it passed during use"
    assert report.completed <= report.calls - 5
    assert report.goodput == report.completed / report.seconds
    assert f"goodput      {report.goodput:,.1f} a second, of " in str(report)
    assert report.ok


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("load_test", [False, True])
def test_passing_over_is_no_violation_and_a_load_test_does_none(told, load_test):
    overload = {"rate": 1000, "hold": 0.02, "hold_jitter": 0, "deadline": 0.1}
    options = {"load_test": load_test}
    report = soak_until(lambda s: s.errors > 300, **overload, tell_deadline=told, options=options)
    assert report.violations == {}
    assert bool(report.stats.passed_over) is not load_test


def test_the_optional_hooks_reach_the_makers_connection():
    calls = []

    class Hooked(MockConnection):
        slow_close = True

        def reset(self, raw, error):
            self.ready = False
            return True

        def get_ready(self):
            calls.append("get_ready")
            gevent.sleep(0.001)
            self.ready = True
            return True

        def move(self):
            calls.append("move")

    assert soak_until(borrows(100), Hooked).violations == {}
    watched = WatchedMaker(MockMaker(Hooked), 1, pytest.fail).make_connection("mock://")
    watched.move()
    assert (watched.movable, watched.slow_close, set(calls)) == (True, True, {"get_ready", "move"})


def test_it_runs_for_its_duration_and_can_run_again():
    soak = Soak(duration=0.1)
    for report in soak.run(), soak.run():
        assert report.seconds >= 0.1
        assert not report.stopped_early


def test_a_soak_that_is_killed_cleans_up():
    maker = MockMaker()
    job = gevent.spawn(Soak(maker, duration=math.inf).run)
    eventually(lambda: maker.open)
    job.kill()
    assert not maker.open


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"borrowers": 0}, "borrowers must be at least 1"),
        ({"borrowers": math.inf}, "borrowers must be finite"),
        ({"duration": math.nan}, "duration must be"),
        ({"hold": -1}, "hold must be zero or more"),
        ({"pause": math.inf}, "pause must be finite"),
        ({"kill_rate": 5}, "kill_rate must be between 0 and 1, not 5"),
        ({"rate": 0}, "rate must be a positive number of calls a second, not 0"),
        ({"deadline": -1}, "deadline must be more than zero"),
        ({"tell_deadline": True}, "tell_deadline needs a deadline"),
        ({"max_size": 0}, "max_size must be at least 1"),
        ({"use": "ping"}, "use must be callable"),
        ({"options": {"max_size": 3}}, "give max_size to Soak itself"),
        ({"options": {"min_idel": 3}}, "did you mean 'min_idle'"),
        ({"maker": MockMaker}, "make_connection"),
        ({"maker": MockMaker(), "multiplexed": True}, "MockMaker does not multiplex"),
        ({"maker": SocketMaker(), "uri": "tcp://localhost"}, "has no port"),
    ],
)
def test_a_bad_setting_is_named_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Soak(**settings)


def test_percentiles_are_within_two_percent():
    rng, waits = random.Random(1), Waits()
    values = sorted(rng.expovariate(100) for _ in range(1000))
    for value in values:
        waits.add(value)
    exact = {"p50": values[499], "p90": values[899], "p99": values[989], "max": values[-1]}
    assert waits.percentiles() == pytest.approx(exact, rel=0.0201)


def test_fairness_falls_to_the_share_of_borrowers_who_were_served():
    assert fairness([7, 7, 7, 7]) == 1
    assert fairness([28, 0, 0, 0]) == 0.25


def test_a_long_timeline_stays_short_and_keeps_its_peaks():
    timeline = Timeline()
    for tick in range(5000):
        timeline.add(Sample(tick, 1, 1, 99 if tick == 1234 else 0, 0, tick, 0, 0))
    assert 300 <= len(timeline.samples) <= 600
    assert [sample.waiting for sample in timeline.samples].count(99) == 1
    assert timeline.samples[-1].borrows == 4999


def test_a_call_that_the_loop_made_late_is_no_goodput():
    def hog_once(raw):
        if not hogged:
            hogged.append(monotonic())
            while monotonic() < hogged[0] + 0.4:
                pass

    hogged = []
    quick = {"hold": 0, "hold_jitter": 0, "max_size": 500}
    report = soak_until(borrows(300), use=hog_once, rate=500, deadline=0.1, **quick)
    # About 150 calls were due in the first 0.3 s, though none could begin until later.
    assert report.errors["missed deadline"].count > 100


@pytest.mark.parametrize("yields", [False, True])
def test_a_deferred_maker_is_called_by_the_borrower_and_must_not_yield(yields):
    class Lazy:
        deferred = True

        def make_connection(self, uri):
            inline.append(type(gevent.getcurrent()) is gevent.Greenlet)
            if yields and len(inline) == 1:
                gevent.sleep(0)
            connection = MockConnection()
            connection.deferred = True
            return connection

    inline = []
    report = soak_until(borrows(20), Lazy(), borrowers=1)
    assert inline == [True]
    assert list(report.violations) == ["a hook yielded that must not"] * yields
    assert (report.stats.created, report.stats.closed) == (1, 1)


def test_a_deferred_maker_passes_under_kills_and_discards():
    maker = MockMaker()
    maker.deferred = True
    assert soak_until(borrows(300), maker, kill_rate=0.3, discard_rate=0.2).violations == {}
