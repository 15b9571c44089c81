"""What goes wrong only on libuv, checked whichever loop runs the rest."""

from tests.support import run_python


def test_ending_a_late_connect_drops_no_timer_unclosed(monkeypatch):
    monkeypatch.setenv("GEVENT_LOOP", "libuv")
    script = """
        import gc, gevent
        from gevent.event import Event
        from gevent.libuv.watcher import timer
        from greenpool import ConnectTimeout, URIPool

        class Stuck:
            def make_connection(self, uri):
                try:
                    gevent.sleep(30)
                finally:
                    ended.set()

        ended = Event()
        timer.__del__ = lambda self: self._watcher and print("dropped")
        with URIPool("stuck", Stuck(), connect_timeout=0.01, connect_grace=0.01) as pool:
            try:
                pool.borrow()
            except ConnectTimeout:
                print(ended.wait(10))
        gc.collect()
        del timer.__del__
    """
    assert run_python(script).split() == ["True"]
