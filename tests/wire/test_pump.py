import threading

import gevent
import pytest
from gevent import socket

from greenpool.wire.channel import Channel
from greenpool.wire.pump import Pump
from tests.support import eventually, run_python


@pytest.fixture
def rig():
    near, far = socket.socketpair()
    channel, heard = Channel(near, 30.0), []
    with near, far:
        pump = Pump(channel, heard.append, bytes, heard.append)
        yield pump, channel, far, heard
        pump.stop()


def on_another_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_a_paused_pump_reads_nothing_until_it_is_resumed(rig):
    pump, _, far, heard = rig
    pump.pause()
    far.sendall(b"x")
    pump.read()
    gevent.sleep(0.005)
    assert heard == []
    pump.resume()
    assert eventually(lambda: heard) == [b"x"]


def test_a_detached_pump_leaves_the_socket_to_another(rig):
    pump, channel, far, heard = rig
    pump.pause()
    on_another_thread(pump.detach)
    pump.resume()
    far.sendall(b"x")
    gevent.sleep(0.005)
    assert (channel.recv(), heard) == (b"x", [])


@pytest.mark.parametrize("paused", [True, False])
def test_another_thread_can_stop_it(rig, paused):
    pump, channel, far, _ = rig
    if paused:
        pump.pause()
    on_another_thread(pump.stop)
    assert far.recv(1) == b""
    eventually(lambda: channel.sock.fileno() < 0)


def test_a_pump_keeps_no_hub_running_but_a_later_wait_on_its_descriptor_does(monkeypatch):
    monkeypatch.setenv("GEVENT_LOOP", "libuv")
    script = """
        import threading, gevent
        from gevent import socket
        from greenpool.wire.channel import Channel
        from greenpool.wire.pump import Pump

        near, far = socket.socketpair()
        pump = Pump(Channel(near, 30.0), print, bytes, print)
        gevent.wait()
        pump.pause()
        descriptor = near.fileno()
        (thread := threading.Thread(target=pump.stop)).start()
        thread.join()
        near, far = socket.socketpair()
        assert near.fileno() == descriptor
        threading.Timer(0.05, far.send, [b"x"]).start()
        print(near.recv(1))
    """
    assert run_python(script).strip() == "b'x'"
