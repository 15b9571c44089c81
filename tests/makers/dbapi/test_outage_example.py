import re

import gevent

from tests.support import ROOT, run_python


def test_the_outage_example_fails_while_silent_and_recovers(postgres, mariadb):
    source = (ROOT / "examples" / "database_outage.py").read_text()
    replays = [
        gevent.spawn(run_python, source, url, "--outage=1", "--read-timeout=0.6")
        for url in (postgres.url, f"mysql://app@127.0.0.1:{mariadb.port}/app")
    ]
    for replay in gevent.joinall(replays):
        output = replay.get()
        assert re.search(r"^healed .*\d+ ok", output, re.M), output
        assert re.search(r"OperationalError|ConnectTimeout", output), output
        assert "Service was back" in output
