"""Choice, ejection and membership, in simulated time."""

from itertools import count

import pytest

from tests.balancing.simulation import HANG, Simulation, steady

FAULTS = {
    "errors": lambda seconds: (0.001, True),
    "hang": lambda seconds: (HANG, False),
    "slow": lambda seconds: (10 * seconds, False),
}

WORK = {
    "long tail": lambda rng: 0.01 * rng.lognormvariate(0, 1.6),
    "slow URLs": lambda rng: steady(rng) * (30 if rng.random() < 0.1 else 1),
    "two speeds": lambda rng: steady(rng) * (0.2 if rng.random() < 0.5 else 6),
    "long polls": lambda rng: 10 if rng.random() < 0.01 else steady(rng),
}

sizes = pytest.mark.parametrize("replicas", [2, 3, 50])
rates = pytest.mark.parametrize("rate", [20, 500])


def sicken(simulation, fault, sick=(0,)):
    def serve(replica, seconds):
        return FAULTS[fault](seconds) if replica in sick else (seconds, False)

    simulation.serve = serve


def heal(simulation):
    sicken(simulation, None, ())


@sizes
def test_calls_are_even_however_light_the_load(replicas):
    simulation = Simulation(replicas, rate=20)
    simulation.run(20)
    shares = simulation.run(60)
    assert [shares[each] for each in range(replicas)] == pytest.approx(
        [1 / replicas] * replicas, rel=0.1
    )


def test_rare_calls_open_no_connection_for_the_sake_of_spreading():
    simulation = Simulation(50, rate=0.02)
    simulation.run(1000)
    assert simulation.connects <= 3


def test_a_pool_with_fewer_slots_than_endpoints_does_not_churn():
    simulation = Simulation(50, rate=100, max_size=10)
    assert len(simulation.run(20)) == simulation.connects == 10


@sizes
@rates
@pytest.mark.parametrize("fault", FAULTS)
def test_a_sick_replica_gets_under_a_hundredth_until_it_heals(fault, rate, replicas):
    simulation = Simulation(replicas, rate)
    simulation.run(400 / rate)
    sicken(simulation, fault)
    simulation.run(2)
    assert simulation.run(60 if rate == 20 else 3)[0] < 0.01
    heal(simulation)
    simulation.run(30 if rate == 20 else 6)
    assert simulation.run(500 / rate)[0] > 0.8 / replicas
    assert set(simulation.ejections) == {0}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("replicas", "sick"), [(3, [0]), (3, [0, 1]), (10, range(5))])
def test_replicas_that_are_sick_from_the_start_are_found(fault, replicas, sick):
    simulation = Simulation(replicas, rate=100)
    sicken(simulation, fault, sick)
    simulation.run(15)
    most = replicas // 2 if fault == "slow" else replicas
    assert set(simulation.ejections) <= set(sick)
    assert len(set(simulation.ejections)) == min(len(sick), most)


def test_a_replica_that_is_only_twice_as_slow_keeps_its_share():
    simulation = Simulation(3, rate=100)
    simulation.serve = lambda replica, seconds: (seconds * (1 if replica else 2), False)
    simulation.run(30)
    assert simulation.ejections == []


def test_one_unusually_quick_replica_does_not_get_all_the_calls():
    simulation = Simulation(10, rate=200)
    sicken(simulation, "slow", range(1, 10))
    simulation.run(10)
    assert simulation.run(5)[0] < 0.25


def test_a_replica_that_was_only_the_first_to_fail_is_soon_back():
    simulation = Simulation(3, rate=20)
    simulation.run(15)
    sicken(simulation, "errors")
    while not simulation.ejections:
        simulation.run(0.05)
    simulation.serve = lambda replica, seconds: (seconds, simulation.rng.random() < 0.3)
    simulation.run(3)
    assert simulation.run(10)[0] > 0.25


@sizes
@rates
@pytest.mark.parametrize("work", WORK)
def test_noise_that_all_replicas_share_ejects_none(work, rate, replicas):
    simulation = Simulation(replicas, rate, WORK[work], max_size=300)
    simulation.serve = lambda replica, seconds: (seconds, simulation.rng.random() < 0.01)
    simulation.run(2500 / rate)
    assert simulation.ejections == []


@sizes
def test_callers_who_poll_without_a_break_eject_none(replicas):
    simulation = Simulation(replicas, rate=20)
    for seconds in (0.3, 0.3, 2, 30):
        simulation.keep_calling(seconds)
    simulation.run(100)
    assert simulation.ejections == []


@sizes
@pytest.mark.parametrize("trouble", [*FAULTS, "pause"])
def test_trouble_that_reaches_all_at_once_ejects_none(trouble, replicas):
    simulation = Simulation(replicas, rate=500, max_size=300)
    simulation.run(2)
    sicken(simulation, trouble, range(replicas))
    if trouble == "pause":
        simulation.serve = lambda replica, seconds: (seconds + max(2.3 - simulation.now, 0), False)
    simulation.run(1)
    heal(simulation)
    simulation.run(1)
    assert simulation.ejections == []


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_replica_that_pauses_briefly_is_not_ejected(replicas):
    def serve(replica, seconds):  # each replica collects garbage for 0.2 s in every 3
        return seconds + max(0.2 - (simulation.now + replica) % 3, 0), False

    simulation = Simulation(replicas, rate=500)
    simulation.serve = serve
    simulation.run(10)
    assert simulation.ejections == []


def test_when_the_rest_fall_sick_too_all_are_used():
    simulation = Simulation(3, rate=20)
    simulation.run(10)
    sicken(simulation, "errors")
    simulation.run(3)
    assert simulation.ejections == [0]
    sicken(simulation, "errors", range(3))
    simulation.run(3)
    assert min(simulation.run(5)[each] for each in range(3)) > 0.2


def test_when_the_last_cannot_be_reached_the_ejected_are_used():
    simulation = Simulation(2, rate=20)
    simulation.run(10)
    sicken(simulation, "errors")
    simulation.run(2)
    assert simulation.ejections == [0]
    simulation.look_up = lambda: [0, 2]
    simulation.refusing = {2}
    simulation.run(20)
    assert simulation.run(1) == {0: 1}
    assert simulation.connects < 20


def test_a_replica_that_refuses_connections_is_tried_again_at_no_cost_to_callers():
    simulation = Simulation(3, rate=20)
    simulation.refusing = {0}
    assert simulation.run(60)[0] == 0
    assert simulation.connects < 20
    simulation.refusing = set()
    simulation.run(10)
    assert simulation.run(10)[0] > 0.3
    assert [(news.kind, news.reason) for news in simulation.news] == [
        ("ejected", "could not connect"),
        ("readmitted", None),
    ]


def test_a_full_pool_makes_room_for_a_newcomer():
    simulation = Simulation(2, rate=200, max_size=6)
    simulation.run(4)
    simulation.look_up = lambda: range(3)
    simulation.run(3)
    assert simulation.run(5)[2] > 0.3
    assert simulation.connects == 8


def test_traffic_follows_a_deployment_that_replaces_every_replica():
    simulation = Simulation(3, rate=20)
    simulation.run(9)
    for first in (1, 2, 3):
        simulation.look_up = lambda first=first: range(first, first + 3)
        simulation.run(5)
    simulation.run(15)
    assert set(simulation.run(5)) == {3, 4, 5}


@pytest.mark.parametrize(("size", "out_of"), [(1, None), (8, None), (8, 20), (3, 10)])
def test_a_name_that_rotates_causes_no_churn(size, out_of):
    simulation, fresh = Simulation(size, rate=20), count(size)
    simulation.look_up = lambda: (
        simulation.rng.sample(range(out_of), size) if out_of else [next(fresh) for _ in range(size)]
    )
    simulation.run(30)
    before = simulation.connects
    simulation.run(300)
    assert simulation.connects - before <= 5
    assert len(simulation.roster.members) <= simulation.connects + 4 * size
