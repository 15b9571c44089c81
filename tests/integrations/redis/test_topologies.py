"""Sentinel and Cluster, on real servers."""

import gevent
import pytest
import redis
from redis.sentinel import MasterNotFoundError, Sentinel

from greenpool.integrations.redis import ConnectionPool, SentinelConnectionPool
from tests.integrations.redis.support import echo_at_once, outcome, start, stats
from tests.servers import redis as servers
from tests.support import eventually


def stock(server, cleanup):
    return cleanup.enter_context(redis.Redis.from_url(server.url, decode_responses=True))


def test_clients_follow_sentinel_through_a_failover(certs, cleanup):
    first = cleanup.enter_context(servers.Redis(certs))
    second = cleanup.enter_context(servers.Redis(certs, f"replicaof {first.host} {first.port}"))
    eventually(lambda: stock(second, cleanup).info()["master_link_status"] == "up")
    watcher = cleanup.enter_context(servers.Sentinel(first))
    sentinel = Sentinel([watcher.address], socket_timeout=5)
    ours = {"connection_pool_class": SentinelConnectionPool}
    master = cleanup.enter_context(sentinel.master_for("main", check_connection=True, **ours))
    replica = cleanup.enter_context(sentinel.slave_for("main", **ours))
    eventually(lambda: sentinel.discover_slaves("main"))

    echo_at_once(master, 50)
    assert stats(master).size == 1
    assert isinstance(master.connection_pool, redis.SentinelConnectionPool)  # django-redis asks
    master.set("key", "before")
    eventually(lambda: replica.get("key") == b"before")
    assert replica.info()["tcp_port"] == second.port
    with pytest.raises(redis.ReadOnlyError):
        replica.set("key", "never")
    with pytest.raises(MasterNotFoundError):
        sentinel.master_for("unknown", **ours).ping()

    first.stop()
    assert isinstance(outcome(master.set, "key", "during"), redis.ConnectionError)
    eventually(lambda: outcome(master.set, "key", "after") is True, timeout=30)
    assert master.connection_pool.master_address == second.address
    assert stock(second, cleanup).get("key") == "after"

    # A master that is demoted with its clients still connected is left at the first refusal.
    stock(second, cleanup).replicaof(*first.address)
    with pytest.raises(redis.ConnectionError, match="previous master is now a slave"):
        master.set("key", "lost")
    eventually(lambda: stats(master).size == 0)


def test_the_plain_pool_says_which_one_sentinel_needs():
    with pytest.raises(TypeError, match="SentinelConnectionPool"):
        Sentinel([]).master_for("main", connection_pool_class=ConnectionPool)


def test_a_cluster_of_three_shares_connections_and_follows_a_moving_slot(
    certs, cleanup, monkeypatch
):
    # On a busy machine, a slow connect or a late reply would rightly get a second connection.
    monkeypatch.setattr("greenpool.core.connect_policy.PATIENCE", 30)
    monkeypatch.setattr("greenpool.integrations.redis.shared.LATE", 30)
    nodes = [cleanup.enter_context(servers.ClusterNode(certs)) for _ in range(3)]
    admins = [stock(node, cleanup) for node in nodes]
    for number, admin in enumerate(admins):
        slots = (number * 5462, min(number * 5462 + 5461, 16383))
        admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for admin, node in zip(admins, nodes[1:] + nodes[:1], strict=True):
        admin.execute_command("CLUSTER", "MEET", *node.address, node.bus_port)
    eventually(lambda: all(a.cluster("info")["cluster_state"] == "ok" for a in admins), 30)
    cluster = redis.RedisCluster.from_url(nodes[0].url, connection_pool_class=ConnectionPool)
    cleanup.callback(cluster.close)

    def use(number):
        cluster.set(f"key{number}", number)
        pipeline = cluster.pipeline()
        for offset in range(5):
            pipeline.incrby(f"other{number}-{offset}", offset)
        return cluster.get(f"key{number}"), pipeline.execute()

    jobs = [start(use, number) for number in range(100)]
    assert [job.get() for job in jobs] == [(b"%d" % n, [0, 1, 2, 3, 4]) for n in range(100)]
    assert all(admin.dbsize() > 100 for admin in admins)
    assert [stats(node.redis_connection).size for node in cluster.get_nodes()] == [1, 1, 1]
    gevent.spawn_later(0.01, cluster.rpush, "jobs", "mine")
    assert cluster.blpop("jobs") == (b"jobs", b"mine")
    assert cluster.execute_command("WAIT", 0, 1, target_nodes=cluster.get_default_node()) == 0

    # While its slot is moving, a new key is reached by ASK, and afterwards by MOVED.
    slot = cluster.keyslot("{moving}")
    source, target = admins[slot // 5462], admins[slot // 5462 - 1]
    source_id, target_id = (admin.execute_command("CLUSTER", "MYID") for admin in (source, target))
    assert source.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot) == 0
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    assert cluster.set("{moving}", "asked")
    for admin in (target, source):
        admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert cluster.get("{moving}") == b"asked"
    assert target.get("{moving}") == "asked"
