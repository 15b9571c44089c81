"""The lists of other libraries' private names, and what a mismatch does."""

import importlib
import importlib.util
import pkgutil
import types

import pytest
import urllib3

from greenpool.wire import private
from greenpool.wire.private import PrivateNames, UnsupportedLibrary
from greenpool.wire.private.urllib3 import RESPONSES
from tests.support import run_python


def every_list():
    for found in pkgutil.iter_modules(private.__path__):
        module = importlib.import_module(f"{private.__name__}.{found.name}")
        for name, value in vars(module).items():
            if isinstance(value, PrivateNames):
                yield f"{found.name}.{name}"


def test_the_installed_libraries_have_every_listed_name():
    # In a process of its own, since importing some libraries patches gevent in.
    lists = [name for name in every_list() if importlib.util.find_spec(name.partition(".")[0])]
    assert {"gevent.SOCKETS", "jh2.MACHINE", "urllib3.RESPONSES"} <= set(lists)
    script = """
        from gevent import monkey
        monkey.patch_all()
        import pkgutil, sys
        for name in sys.argv[1:]:
            for mismatch in pkgutil.resolve_name(f"greenpool.wire.private.{name}").mismatches():
                print(name, mismatch)
    """
    assert run_python(script, *lists) == ""


def test_a_mismatch_is_refused_by_name_or_warned_of_once():
    def entries():
        yield types.SimpleNamespace(_kept=None), "_kept _renamed"
        yield types._gone, "anything"

    names = PrivateNames("somelib", entries)
    with pytest.raises(
        UnsupportedLibrary, match=r"somelib: SimpleNamespace has no _renamed.*_gone"
    ):
        names.require()
    with pytest.warns(RuntimeWarning, match="Stock code runs") as caught:
        assert not names.match_or_warn("Stock code runs.")
        assert not names.match_or_warn("Stock code runs.")
    assert len(caught) == 1


def test_a_new_field_that_responses_would_share_is_a_mismatch(monkeypatch):
    stock = urllib3.HTTPResponse.__init__

    def with_a_list(self, **options):
        stock(self, **options)
        self._trailers = []

    monkeypatch.setattr(urllib3.HTTPResponse, "__init__", with_a_list)
    monkeypatch.setattr(RESPONSES, "_mismatches", None)
    assert RESPONSES.mismatches() == ["HTTPResponse._trailers would be shared between responses"]


def test_a_tls_socket_whose_inside_is_renamed_is_refused_rather_than_used_in_clear_text():
    script = """
        import inspect
        import gevent.socket, gevent.ssl
        source = inspect.getsource(gevent.ssl.SSLSocket).replace("._sslobj", "._tls")
        exec(source, vars(gevent.ssl))
        gevent.ssl.SSLContext.sslsocket_class = gevent.ssl.SSLSocket
        from greenpool.wire.channel import Channel
        try:
            Channel(gevent.socket.socketpair()[0], 1)
        except RuntimeError as error:
            print(error)
    """
    assert "SSLSocket has no _sslobj" in run_python(script)
