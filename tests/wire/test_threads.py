"""Moving and closing sockets across native threads, on each event loop."""

import pytest

from tests.support import run_python

SCRIPT = """
    import sys
    import gevent
    gevent.config.loop = sys.argv[1]
    import os, queue, socket, ssl, threading
    import gevent.socket, gevent.ssl, trustme
    from urllib3.util.ssltransport import SSLTransport
    from greenpool.wire.channel import Channel
    from greenpool.wire.threads import hang_up, move_here

    authority = trustme.CA()
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("a.test").configure_cert(serving)
    calling = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    calling.load_verify_locations(cadata=authority.cert_pem.bytes().decode())

    class Accepting:
        def wrap_bio(self, incoming, outgoing, server_hostname):
            return serving.wrap_bio(incoming, outgoing, server_side=True)

    def echo(sock, layers):
        if layers:
            sock = serving.wrap_socket(sock, server_side=True)
        with SSLTransport(sock, Accepting()) if layers == 2 else sock as sock:
            while data := sock.recv(100):
                threading.Event().wait(0.002)  # so that the client has to wait
                sock.sendall(data)

    def connect(layers):
        near, far = socket.socketpair()
        server = threading.Thread(target=echo, args=(far, layers), daemon=True)
        server.start()
        sock = gevent.socket.socket(fileno=near.detach())
        sock.settimeout(10)
        if layers:
            sock = calling.wrap_socket(sock, server_hostname="a.test")
        if layers == 2:
            sock = SSLTransport(sock, calling, "a.test")
        talk(sock)
        return sock, server

    def talk(sock):
        sock.sendall(b"hello")
        assert sock.recv(100) == b"hello"

    def owner(state, layers, made, done):
        hub = gevent.get_hub()
        made.put((*connect(layers), hub))
        if state == "running":
            while not done.is_set():
                gevent.sleep(0.002)
        elif state == "at rest":
            done.wait()
            gevent.sleep(0.002)
        if state != "destroyed from outside":
            made.put(len(getattr(hub.loop, "_io_watchers", ())) if done.is_set() else 0)
            hub.destroy(destroy_loop=True)

    def trial(state, layers, use):
        made, done = queue.Queue(), threading.Event()
        thread = threading.Thread(target=owner, args=(state, layers, made, done), daemon=True)
        thread.start()
        sock, server, hub = made.get(timeout=10)
        if state.startswith("destroyed"):
            thread.join()
        if state == "destroyed from outside":
            hub.destroy(destroy_loop=True)
            made.put(0)
        use(sock)
        hang_up(sock)
        hang_up(sock)
        assert sock.fileno() == -1
        server.join()
        threading.Event().wait(0.01)
        done.set()
        thread.join()
        assert made.get() == 0, "the old loop still has a watcher"

    def move_and_talk(sock):
        move_here(sock)
        talk(sock)

    def talk_on_a_channel(sock):
        channel = Channel(sock, 10)
        channel.send_nowait(b"hello")
        assert channel.recv() == b"hello"

    gevent.sleep(0.001)
    before = len(os.listdir("/dev/fd"))
    for state in ("running", "at rest", "destroyed", "destroyed from outside"):
        for layers in range(3):
            for use in (move_and_talk, talk_on_a_channel, lambda sock: None):
                trial(state, layers, use)

    # A reader on another thread is not robbed of its socket, but can be hung up on.
    def read(made):
        sock, server = connect(0)
        gevent.spawn(made.put, (sock, server))
        try:
            made.put(sock.recv(1))
        except OSError:
            made.put(b"")
        while sock.fileno() >= 0:
            gevent.sleep(0.002)
        gevent.sleep(0.002)  # gevent closes an awaited socket in the next turn
        gevent.get_hub().destroy(destroy_loop=True)

    made = queue.Queue()
    thread = threading.Thread(target=read, args=(made,), daemon=True)
    thread.start()
    sock, server = made.get()
    try:
        move_here(sock)
    except gevent.exceptions.ConcurrentObjectUseError:
        print("refused")
    hang_up(sock)
    assert made.get() == b""
    thread.join()
    server.join()
    print(len(os.listdir("/dev/fd")) - before)
"""


@pytest.mark.parametrize("loop", ["libev-cext", "libuv"])
def test_a_socket_moves_and_closes_whatever_its_old_hub_is_doing(loop):
    assert run_python(SCRIPT, loop).split() == ["refused", "0"]


def test_only_its_own_thread_closes_a_watcher_of_a_libuv_loop_that_is_ending():
    """Destroying the loop closes every watcher, and a second close aborts the process."""
    source = """
        import gevent
        gevent.config.loop = "libuv"
        import threading
        from greenpool.wire.threads import discard

        def end():
            hub = gevent.get_hub()
            loop, timer = hub.loop, hub.loop.timer(1)
            timer.start(print)
            other = threading.Thread(target=discard, args=(loop, timer))
            other.start()
            other.join()
            print([each.closing for each in loop.debug() if each.watcher is timer])
            hub.destroy(destroy_loop=True)

        thread = threading.Thread(target=end)
        thread.start()
        thread.join()
    """
    assert run_python(source) == "[0]\n"
