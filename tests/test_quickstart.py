import re

from tests.support import ROOT, run_python


def test_the_quickstart_runs_as_a_lone_file_and_shows_what_it_promises():
    output = run_python((ROOT / "examples" / "quickstart.py").read_text())
    assert "1000 got the right reply" in output
    assert "The server saw 5 connections" in output
    assert "ConnectTimeout: tcp://127.0.0.1" in output
    assert "late_closed=1" in output
    assert "BACK AGAIN" in output
    assert re.search(r"borrows +1001\n", output)
