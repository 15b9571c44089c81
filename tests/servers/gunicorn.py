"""gunicorn, with two gevent workers that share a directory for Prometheus."""

import sys

from tests.servers.process import Server
from tests.support import ROOT


class Gunicorn(Server):
    """Serves ``app`` from ``examples`` or its own directory. Keywords go in its environment."""

    port_taken_message = "Connection in use"

    def __init__(self, app, *flags, **variables):
        super().__init__()
        self._arguments = (app, *flags)
        self._variables = variables

    def prepare(self):
        (self.directory / "metrics").mkdir()

    def command(self):
        variables = {
            "HOME": self.directory,
            "XDG_RUNTIME_DIR": self.directory,
            "PROMETHEUS_MULTIPROC_DIR": self.directory / "metrics",
            **self._variables,
        }
        return [
            *("env", *(f"{name}={value}" for name, value in variables.items())),
            *(sys.executable, "-m", "gunicorn", "--worker-class=gevent", "--workers=2"),
            *(f"--bind={self.host}:{self.port}", f"--pythonpath={ROOT},{ROOT / 'examples'}"),
            *self._arguments,
        ]
