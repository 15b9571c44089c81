"""``python -m greenpool soak``."""

import json
import sys
from xml.etree import ElementTree

import pytest

from greenpool.__main__ import main
from greenpool.testing import Soak
from greenpool.testing.targets import MOCKS
from tests.servers.process import free_port
from tests.support import ScriptedServer, run_python


@pytest.fixture
def soak(monkeypatch, capsys):
    """Run the command for 50 borrows or errors, however long that takes, and give its outcome."""
    run = Soak.run

    def run_briefly(self, on_sample=None):
        def watch(sample):
            if on_sample is not None:
                on_sample(sample)
            if sample.borrows + sample.errors >= 50:
                self.duration = sample.time

        return run(self, watch)

    def soak(*arguments):
        status = main(["soak", "--duration=60", "--borrowers=20", "--seed=1", *map(str, arguments)])
        return status, capsys.readouterr()

    monkeypatch.setattr(Soak, "run", run_briefly)
    return soak


@pytest.mark.parametrize("name", MOCKS)
def test_each_named_mock_passes(soak, name):
    status, output = soak(name, "--kill-rate", 0.1)
    assert status == 0
    assert output.out.startswith(f"Soak of mock://{name} for ")
    assert output.out.endswith("violations   none\nPASSED\n")
    assert output.err == ""


def test_json_is_the_whole_report_and_nothing_else(soak):
    report = json.loads(soak("--json", "--max-size", 3)[1].out)
    assert report["ok"] is True
    assert report["seed"] == 1
    assert report["borrows"] == report["stats"]["borrows"] >= 50
    assert max(sample["size"] for sample in report["timeline"]) == 3


@pytest.mark.parametrize("uri", ["uri", "tls_uri", "unix_uri"])
def test_a_socket_server_is_sent_requests_whose_replies_are_checked(soak, redis, certs, uri):
    trust = ["--ca", certs.ca] if uri == "tls_uri" else []
    status, output = soak(getattr(redis, uri), "--send", r"ECHO {id}\r\n", *trust)
    assert status == 0
    assert "errors       none" in output.out


@pytest.mark.parametrize("protocol", [[], ["--multiplexed"]])
def test_so_is_an_http_server(soak, nginx, certs, protocol):
    status, output = soak(nginx.https_url + "/echo-uri/{id}", "--ca", certs.ca, *protocol)
    assert status == 0
    assert "errors       none" in output.out


def test_a_crossed_reply_exits_with_1(soak):
    def one_behind(sock):
        last = b"soak999999999999"
        while data := sock.recv(64):
            sock.sendall(last)
            last = data

    with ScriptedServer(one_behind) as server:
        status, output = soak(f"tcp://{server.host}:{server.port}", "--send", "{id}")
    assert status == 1
    assert "a reply was wrong" in output.out


def test_a_server_that_is_down_exits_with_3(soak):
    status, output = soak(f"tcp://127.0.0.1:{free_port()}")
    assert status == 3
    assert "ConnectionRefusedError" in output.out


@pytest.mark.parametrize("maker", ["MockMaker", "MockConnection"])
def test_a_maker_and_a_use_are_loaded_by_name(soak, maker):
    names = [
        "--maker",
        f"greenpool.testing:{maker}",
        "--use",
        "greenpool.testing:MockConnection.die",
    ]
    status, output = soak("my://server", "--json", *names)
    report = json.loads(output.out)
    assert (status, report["origin"]) == (0, "my://server")
    assert report["stats"]["created"] >= report["borrows"]


def test_the_plot_is_written(soak, tmp_path):
    assert soak("--plot", tmp_path / "soak.svg")[0] == 0
    drawing = (tmp_path / "soak.svg").read_text()
    assert ElementTree.fromstring(drawing).tag.endswith("svg")
    for label in "size", "borrowed", "callers waiting", "longest wait (ms)":
        assert label in drawing


def test_a_terminal_gets_a_progress_bar_that_is_wiped(soak, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress = soak()[1].err
    assert "/60 s" in progress
    assert progress.endswith("\r\x1b[K")


CTRL_C = """
    import os, runpy, signal, sys, types

    calls = []

    def press(raw):
        calls.append(raw)
        if len(calls) == 20:
            os.kill(os.getpid(), signal.SIGINT)

    sys.modules["keyboard"] = types.SimpleNamespace(press=press)
    sys.argv[1:] = ["soak", "--duration", "inf", "--use", "keyboard:press"]
    try:
        runpy.run_module("greenpool", run_name="__main__")
    except SystemExit as end:
        print("status", end.code)
"""


def test_ctrl_c_prints_the_summary():
    output = run_python(CTRL_C)
    assert "stopped early" in output
    assert output.endswith("status 130\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("keepalife", "neither a mock (keepalive, closing, late, flaky)"),
        ("redis://user:secret@localhost", "neither a mock"),
        ("tcp://localhost", "has no port"),
        ("--borrowers 0", "borrowers must be at least 1"),
        ("--duration -1", "duration must be more than zero"),
        ("--kill-rate 2", "kill_rate must be between 0 and 1"),
        ("--max-size many", "invalid int value"),
        ("--send PING", "need a real URI"),
        ("http://localhost --send PING", "--send is for sockets"),
        ("tcp://localhost:1 --send PING --use os:getcwd", "not both"),
        ("tcp://localhost:1 --multiplexed", "SocketMaker does not multiplex"),
        ("tcp://localhost:1 --ca ca.pem", "--ca needs a tls:// or https:// URI"),
        ("tls://localhost:1 --ca missing.pem", "missing.pem"),
        ("--maker nowhere:Maker", "cannot load 'nowhere:Maker'"),
        ("--maker os:sep", "make_connection"),
        ("--plot soak.txt", "must end in one of"),
        ("--plot missing/soak.png", "cannot write"),
    ],
)
def test_bad_input_exits_with_2_before_anything_runs(capsys, monkeypatch, arguments, message):
    monkeypatch.delattr(Soak, "run")
    with pytest.raises(SystemExit) as end:
        main(["soak", *arguments.split()])
    error = capsys.readouterr().err
    assert end.value.code == 2
    assert message in error
    assert "secret" not in error


def test_a_plot_without_matplotlib_names_the_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "greenpool.testing.plot", None)
    with pytest.raises(SystemExit):
        main(["soak", "--plot", "soak.png"])
    assert "plot extra" in capsys.readouterr().err
