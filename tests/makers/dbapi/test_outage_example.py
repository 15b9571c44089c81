import re

import gevent

from tests.support import ROOT, run_python


def test_the_outage_example_fails_while_silent_and_recovers(postgres, mariadb):
    # At the end, the proxy is gone, and cancels that cannot get through would hold up the exit.
    source = f"""
        import runpy
        from greenpool.makers.dbapi import monitor

        monitor.CANCEL_WITHIN = monitor.REACH_WITHIN = 0.2
        runpy.run_path({str(ROOT / "examples" / "database_outage.py")!r}, run_name="__main__")
    """
    replays = [
        gevent.spawn(run_python, source, url, "--outage=1", "--read-timeout=0.6")
        for url in (postgres.url, f"mysql://app@127.0.0.1:{mariadb.port}/app")
    ]
    for replay in gevent.joinall(replays):
        output = replay.get()
        assert re.search(r"^healed .*\d+ ok", output, re.M), output
        assert re.search(r"^silence .*\d+ (OperationalError|Connect\w+)", output, re.M), output
        assert "Service was back" in output
