"""The ``locust`` command, on the example, against nginx."""

import json
import subprocess
import sys
from contextlib import ExitStack

from greenpool.integrations.locust import WAIT_ROW
from tests.servers import Nginx
from tests.servers.process import HOST, free_port
from tests.support import ROOT, eventually

#: Gives each of the 48 users 50 tasks, and quits once all are reported. A stop at an arbitrary
#: moment could catch a request in flight, which nginx would log and Locust would not count.
REFEREE = """
import json
from collections import Counter
from pathlib import Path

import gevent
from locust import events, runners
from locust.runners import MasterRunner

runners.WORKER_REPORT_INTERVAL = 0.2
by_worker = Counter()

@events.worker_report.add_listener
def count(client_id, data):
    by_worker[client_id] += data["stats_total"]["num_requests"]

def ration(user):
    user.done = getattr(user, "done", 0) + 1
    return 0.002 if user.done < 50 else 3600

@events.init.add_listener
def watch(environment, **_):
    def conduct(runner):
        while by_worker.total() < 48 * 50:
            gevent.sleep(0.05)
        runner.quit()

    for kind in environment.user_classes:
        kind.wait_time = ration
    if isinstance(environment.runner, MasterRunner):
        gevent.spawn(conduct, environment.runner)

@events.quitting.add_listener
def report(environment, **_):
    if isinstance(environment.runner, MasterRunner):
        stats = environment.stats
        Path("figures.json").write_text(json.dumps({
            "total": stats.total.num_requests,
            "failures": stats.total.num_failures,
            "workers": list(by_worker.values()),
            "rows": {row.name: row.num_requests for row in stats.entries.values()},
        }))
"""


def test_a_master_with_two_workers_counts_what_nginx_logged(certs, tmp_path):
    (tmp_path / "referee.py").write_text(REFEREE)
    port = free_port()
    locust = [sys.executable, "-m", "locust", "-f", f"{ROOT}/examples/locustfile.py,referee.py"]
    master = [*locust, "--master", f"--master-bind-host={HOST}", f"--master-bind-port={port}"]
    master += ["--headless", "--expect-workers=2", "--users=48", "--spawn-rate=100"]
    worker = [*locust, "--worker", f"--master-host={HOST}", f"--master-port={port}"]
    log = tmp_path / "log"
    with Nginx(certs, access_log=True) as nginx, log.open("wb") as out, ExitStack() as stack:
        processes = []
        for command in ([*master, f"--host={nginx.url}"], worker, worker):
            process = subprocess.Popen(
                command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=out, stderr=out
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        eventually(lambda: all(process.poll() is not None for process in processes), timeout=90)
        logged = [line.split() for line in nginx.requests()]
    assert [process.returncode for process in processes] == [0, 0, 0], log.read_text()
    assert "Traceback" not in log.read_text()
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["failures"] == 0
    assert [count > 0 for count in figures["workers"]] == [True, True]
    assert figures["total"] == sum(figures["workers"]) == len(logged) == 48 * 50
    rows = figures["rows"]
    assert rows["/?page=[n]"] == sum(line[3].startswith("/?page=") for line in logged)
    assert rows["/"] + rows["call"] == sum(line[3] == "/" for line in logged)
    assert rows[WAIT_ROW[0]] > 0
    # A connection for each of 36 visitors, and at most 4 for each worker's services.
    assert 36 < len({line[0] for line in logged}) <= 36 + 8
