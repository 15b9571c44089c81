"""Ways of connecting and logging in, and the keywords that are refused."""

import logging

import gevent.ssl
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from greenpool.integrations.redis import ConnectionPool
from tests import servers
from tests.integrations.redis.support import calls, echo_at_once, stats
from tests.support import ScriptedServer, eventually


def use_both_kinds(client):
    """Return what the server knows of a private connection, having used a shared one too."""
    echo_at_once(client, 3)
    assert client.set("large", b"x" * 3_000_000)
    assert client.pipeline().rpush("list", client.get("large")).execute() == [1]
    assert len(client.blpop("list")[1]) == 3_000_000
    return client.client_info()


def test_the_database_and_name_apply_to_every_connection(server, connect, admin):
    use_both_kinds(connect(f"{server.url}/3", client_name="orders"))
    ours = [entry for entry in admin.client_list() if entry["name"] == "orders"]
    assert [entry["db"] for entry in ours] == ["3", "3"]


def test_a_unix_socket(server, connect):
    client = connect(f"{server.unix_uri}?db=2")
    assert "U" in use_both_kinds(client)["flags"]


def test_tls_is_verified(server, connect, certs, cleanup):
    use_both_kinds(connect(server.tls_url, ssl_ca_certs=certs.ca))
    with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(server.tls_url).ping()
    assert connect(f"{server.tls_url}?ssl_cert_reqs=none").ping()


def test_tls_has_the_verify_flags_of_redis_py(connect, certs, cleanup):
    pair, intermediate = certs.issue_through_intermediate()
    lines = [f"tls-cert-file {pair.cert}", f"tls-key-file {pair.key}"]
    server = cleanup.enter_context(servers.Redis(certs, *lines))
    assert connect(server.tls_url, ssl_ca_certs=intermediate).ping()
    whole_chain = {"ssl_exclude_verify_flags": [gevent.ssl.VERIFY_X509_PARTIAL_CHAIN]}
    with pytest.raises(redis.ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(server.tls_url, ssl_ca_certs=intermediate, **whole_chain).ping()


def test_pools_with_the_same_tls_settings_load_certificates_once(
    server, connect, certs, monkeypatch
):
    loads = []
    monkeypatch.setattr(gevent.ssl.SSLContext, "load_default_certs", lambda self: loads.append(1))
    for _ in range(5):
        client = connect(server.tls_url, ssl_ca_certs=certs.ca, ssl_ciphers="HIGH")
        assert client.ping() and client.ping()
        assert stats(client).created == 1
    assert len(loads) == 1


def test_tls_checks_the_host_and_presents_a_certificate(connect, certs, cleanup):
    pair = certs.issue("elsewhere", "elsewhere.test")
    lines = [f"tls-cert-file {pair.cert}", f"tls-key-file {pair.key}", "tls-auth-clients yes"]
    server = cleanup.enter_context(servers.Redis(certs, *lines, f"tls-ca-cert-file {certs.ca}"))
    ours = {"ssl_certfile": certs.client_a.cert, "ssl_keyfile": certs.client_a.key}
    with pytest.raises(redis.ConnectionError, match="mismatch"):
        connect(server.tls_url, ssl_ca_certs=certs.ca, **ours).ping()
    lax = {"ssl_ca_certs": certs.ca, "ssl_check_hostname": False}
    assert connect(server.tls_url, **lax, **ours).ping()
    with pytest.raises(redis.ConnectionError):
        connect(server.tls_url, **lax).ping()


@pytest.fixture
def user(admin):
    admin.execute_command("ACL SETUSER app reset on >s3cr@t ~app:* &* +@all")
    yield
    admin.acl_deluser("app")


@pytest.mark.parametrize("protocol", [2, 3])
def test_an_acl_user_has_its_own_rights(server, connect, user, protocol):
    client = connect(server.url.replace("//", "//app:s3cr%40t@"), protocol=protocol)
    assert client.set("app:key", 1)
    with pytest.raises(redis.exceptions.NoPermissionError):
        client.get("other")
    assert client.acl_whoami() in ("app", b"app")
    assert "s3cr" not in repr(client) + client.connection_pool.describe()


def test_a_wrong_password_is_redis_pys_error_and_is_not_logged(connect, user, caplog):
    caplog.set_level(logging.DEBUG, "greenpool")
    with pytest.raises(redis.AuthenticationError) as caught:
        connect(username="app", password="hunter2").get("app:key")
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__} {caplog.text}"


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_password_that_the_server_quotes_is_not_logged(connect, certs, caplog, protocol):
    with (
        servers.Redis(certs, 'rename-command HELLO ""', 'rename-command AUTH ""') as server,
        pytest.raises(redis.ResponseError, match="unknown command") as caught,
    ):
        connect(server.url, password="hunter2", protocol=protocol).ping()
    assert "unknown command" in caplog.text
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__} {caplog.text}"


def test_only_djangos_cache_is_given_a_pool_again(server):
    parser = redis.connection.DefaultParser
    first, second = (ConnectionPool.from_url(server.url, parser_class=parser) for _ in range(2))
    assert first is not second


def test_a_credential_provider_is_asked_for_each_connection(connect, admin, user):
    class Provider(redis.CredentialProvider):
        password = "s3cr@t"

        def get_credentials(self):
            return "app", self.password

    client = connect(credential_provider=Provider())
    assert client.set("app:key", 1)
    admin.execute_command("ACL SETUSER app resetpass >second")
    Provider.password = "second"
    client.connection_pool.re_auth_callback("a new token")
    assert client.get("app:key") == b"1"
    assert stats(client).created == 2


def test_a_server_that_turns_read_only_is_left_if_redis_py_is_told_to_retry(connect):
    def serve(sock):
        reply = b"-READONLY no\r\n" if server.accepted == 1 else b"+OK\r\n"
        while data := sock.recv(4096):
            sock.sendall(reply if b"$3\r\nSET" in data else b"+OK\r\n" * data.count(b"CLIENT"))

    with ScriptedServer(serve) as server:
        retrying = {"retry": Retry(NoBackoff(), 1), "retry_on_error": [redis.ReadOnlyError]}
        assert connect(f"redis://{server.host}:{server.port}", protocol=2, **retrying).set("a", 1)


def test_a_server_without_resp3_gives_the_same_results(connect, certs):
    with servers.Redis(certs, 'rename-command HELLO ""') as server:
        client = connect(server.url)
        client.zadd("scores", {"a": 1})
        assert client.zrange("scores", 0, 1, withscores=True) == [(b"a", 1.0)]
        assert client.bzpopmin("scores") == (b"scores", b"a", 1.0)


def test_idle_connections_get_health_checks(connect, admin):
    client = connect(ping_interval=0.02)
    client.get("key")
    client.client_id()
    eventually(lambda: [entry["cmd"] for entry in admin.client_list()].count("ping") == 2)
    assert (client.get("key"), stats(client).closed) == (None, 0)
    connect(health_check_interval=0.02).get("key")
    client.close()
    before = calls(admin, "ping")
    eventually(lambda: calls(admin, "ping") > before + 1)


@pytest.mark.parametrize(
    "keywords",
    [
        {"cache_config": object()},
        {"ssl_validate_ocsp": True},
        {"parser_class": type("Parser", (), {})},
        {"connection_class": type("Mine", (redis.Connection,), {})},
        {"socket_timeuot": 1},
        {"max_size": 1, "max_connections": 2},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_be_honoured_is_refused_by_name(server, keywords):
    with pytest.raises(TypeError, match=next(iter(keywords))):
        ConnectionPool.from_url(server.url, **keywords)


def test_the_pools_events_tell_the_two_kinds_apart(server, connect):
    events = []
    client = connect(name="cache", listener=events.append)
    client.get("key")
    client.client_id()
    origins = {event.origin for event in events if event.kind == "borrowed"}
    assert origins == {f"{server.url}/0", f"{server.url}/0#private"}
    assert stats(client).borrows == 2


def test_a_closed_pool_opens_again_as_redis_pys_does(client, admin):
    client.ping()
    client.client_id()
    client.close()
    eventually(lambda: admin.info("clients")["connected_clients"] == 1)
    assert client.ping()
