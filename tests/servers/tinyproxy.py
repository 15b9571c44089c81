"""An HTTP proxy that forwards requests and tunnels with CONNECT."""

import re

from tests.servers.process import Server, find_program


class Tinyproxy(Server):
    """Listens at ``url`` and reaches only loopback. ``auth`` is a user name and a password."""

    port_taken_message = "Could not create listening sockets"

    def __init__(self, *, auth=None):
        super().__init__()
        self._auth = auth

    def command(self):
        self.url = f"http://{self.host}:{self.port}"
        targets = self.write("targets", "^localhost$\n^127\\.0\\.0\\.1$\n^\\[?::1]?$\n")
        config = [
            f"Listen {self.host}",
            f"Port {self.port}",
            f"Allow {self.host}",
            f'Filter "{targets}"',
            "FilterExtended Yes",
            "FilterDefaultDeny Yes",
            "MaxClients 500",
            "Timeout 60",
            "LogLevel Connect",
        ]
        if self._auth:
            config.append("BasicAuth {} {}".format(*self._auth))
        path = self.write("tinyproxy.conf", "\n".join(config) + "\n")
        return [find_program("tinyproxy", "tinyproxy"), "-d", "-c", path]

    def requests(self):
        """The request lines received so far, such as ``CONNECT localhost:443 HTTP/1.1``."""
        return re.findall(r"Request \(file descriptor \d+\): (.*)", self.log())
