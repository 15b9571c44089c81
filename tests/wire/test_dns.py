import _socket
import os
import socket
import threading

import gevent
import pytest

from greenpool.wire import dns
from tests.support import eventually, open_descriptors


class NameServer:
    """Stands in for the system's resolver. A question that is lost waits until ``release``."""

    def __init__(self):
        self.address = "127.0.0.1"
        self.error = None
        self.to_lose = 0
        self.asked = []
        self.released = threading.Event()
        self.release = self.released.set
        self._real = _socket.getaddrinfo

    def getaddrinfo(self, host, port, family, kind, protocol=0, flags=0):
        if flags & socket.AI_NUMERICHOST:
            return self._real(host, port, family, kind, protocol, flags)
        self.asked.append(host)
        address = self.address
        self.to_lose -= 1
        if self.to_lose >= 0 or host.startswith("dead"):
            self.released.wait()
        if self.error:
            raise socket.gaierror(self.error, "no answer")
        return self._real(address, port, family, kind)


@pytest.fixture
def names(monkeypatch):
    server = NameServer()
    monkeypatch.setattr(_socket, "getaddrinfo", server.getaddrinfo)
    monkeypatch.setattr(dns, "_resolver", dns._Resolver())
    monkeypatch.setattr(dns, "SLOW", 0.02)
    with gevent.Timeout(10):
        yield server
    server.release()
    eventually(lambda: not dns._resolver._threads)


def address_of(name):
    [(_, (address, port))] = dns.resolve(name, 80)
    assert port == 80
    return address


def test_the_answer_is_the_systems_own():
    for host in ("localhost", "127.0.0.1", "::1"):
        assert dns.getaddrinfo(host, 443) == socket.getaddrinfo(host, 443, 0, socket.SOCK_STREAM)


def test_a_lost_question_is_asked_again_once_for_all_callers(names):
    names.to_lose = 1
    callers = [gevent.spawn(address_of, "api.test") for _ in range(50)]
    assert {caller.get() for caller in callers} == {"127.0.0.1"}
    assert len(names.asked) <= 3


def test_dead_names_keep_no_other_waiting(names):
    dead = [gevent.spawn(address_of, f"dead{number}.test") for number in range(20)]
    eventually(lambda: len(names.asked) == 60)
    assert address_of("api.test") == "127.0.0.1"
    gevent.killall(dead)


def test_a_recent_answer_serves_only_while_the_lookup_is_slow(names):
    assert address_of("api.test") == "127.0.0.1"
    names.address, names.to_lose = "127.0.0.2", 3
    assert address_of("api.test") == "127.0.0.1"
    names.release()
    eventually(lambda: address_of("api.test") == "127.0.0.2")


def test_a_recent_answer_outlasts_an_outage_but_not_the_names_removal(names, monkeypatch):
    monkeypatch.setattr(dns, "SLOW", 60)
    address_of("api.test")
    names.error = socket.EAI_AGAIN
    assert address_of("api.test") == "127.0.0.1"
    for names.error in (socket.EAI_NONAME, socket.EAI_AGAIN):
        with pytest.raises(socket.gaierror):
            address_of("api.test")


def test_an_old_answer_is_not_used(names, monkeypatch):
    address_of("api.test")
    monkeypatch.setattr(dns, "RECENT", 0)
    names.error = socket.EAI_AGAIN
    with pytest.raises(socket.gaierror):
        address_of("api.test")


def test_names_beyond_the_limit_on_threads_wait_their_turn(names, monkeypatch):
    monkeypatch.setattr(dns, "MAX_THREADS", 2)
    callers = [gevent.spawn(address_of, f"dead{number}.test") for number in range(10)]
    eventually(lambda: len(names.asked) == 2)
    gevent.sleep(0.1)
    assert len(names.asked) == 2
    names.release()
    assert [caller.get() for caller in callers] == ["127.0.0.1"] * 10


def test_one_thread_answers_questions_that_follow_each_other(names, monkeypatch):
    monkeypatch.setattr(dns, "LINGER", 30)
    for _ in range(5):
        assert dns.resolve("localhost", 80)
        eventually(lambda: dns._resolver._spare)
    assert dns._resolver._threads == 1
    monkeypatch.setattr(dns, "LINGER", 0)
    assert dns.resolve("localhost", 80)


def test_threads_that_look_a_name_up_and_end_leave_nothing(names):
    found = []

    def work():
        found.append(address_of("api.test"))
        gevent.get_hub().destroy(destroy_loop=True)

    before = open_descriptors()
    for _ in range(20):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert found == ["127.0.0.1"] * 20
    eventually(lambda: not dns._resolver._threads and open_descriptors() <= before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_does_not_wait_for_its_parents_lookup(names):
    names.to_lose = 3
    parents = gevent.spawn(address_of, "api.test")
    eventually(lambda: len(names.asked) == 3)
    if not (child := os.fork()):
        try:
            parents.kill()
            os._exit(address_of("api.test") != "127.0.0.1")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    parents.kill()
