import gevent
import pytest

from greenpool.testing import MockConnection, MockMaker


def outcomes(maker):
    for _ in range(200):
        try:
            yield maker.make_connection("mock").is_open()
        except ConnectionRefusedError:
            yield "refused"


def test_a_connection_records_how_it_is_treated():
    connection = MockConnection()
    assert connection.raw is connection
    assert (connection.ping(), connection.pings) == (True, 1)
    connection.die()
    assert (connection.is_open(), connection.closed) == (False, False)
    connection.close()
    assert (connection.closed, connection.closes) == (True, 1)
    assert repr(connection) == f"<MockConnection {connection.local_address} dead>"


def test_the_maker_keeps_count():
    maker = MockMaker()
    first, second = maker.make_connection("mock"), maker.make_connection("mock")
    first.close()
    maker.error = KeyError
    with pytest.raises(KeyError):
        maker.make_connection("mock")
    assert (maker.attempts, maker.connections, maker.open) == (3, [first, second], [second])


def test_random_faults_repeat_with_their_seed():
    first, again, other = (
        list(outcomes(MockMaker(fail_rate=0.3, close_rate=0.3, seed=seed))) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert set(first) == {True, False, "refused"}


@pytest.mark.parametrize("seconds", [float("inf"), lambda: 60])
def test_a_connect_can_be_slow(seconds):
    maker = MockMaker(connect_time=seconds)
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.005):
        maker.make_connection("mock")
    assert (maker.attempts, maker.connections) == (1, [])


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 1), ({"multiplexed": True}, 100), ({"max_borrowers": 5}, 5)]
)
def test_multiplexing_follows_from_either_option(options, limit):
    maker = MockMaker(**options)
    connection = maker.make_connection("mock")
    assert connection.max_borrowers == limit
    assert maker.multiplexed == connection.multiplexed == (limit > 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fail_rate", 2),
        ("close_rate", float("nan")),
        ("connect_time", -1),
        ("max_borrowers", 0),
        ("error", OSError("an instance")),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        MockMaker(**{name: value})
