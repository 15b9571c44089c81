"""The nghttp2 project's HTTP/2 server, whose limits and windows can be set."""

from tests.servers.content import SMALL_BODY, write_files
from tests.servers.process import Server, find_program


class Nghttpd(Server):
    """Serves ``/`` and ``/files/...`` at ``url``: over TLS with ``certs``, else in clear text.

    ``arguments`` go to the program: ``Nghttpd("--max-concurrent-streams=2", "--echo-upload")``.
    """

    def __init__(self, *arguments, certs=None):
        super().__init__()
        self._arguments = arguments
        self._certs = certs

    def prepare(self):
        self.root = self.directory / "www"
        write_files(self.root)
        (self.root / "index.html").write_bytes(SMALL_BODY)

    def command(self):
        self.url = f"{'https' if self._certs else 'http'}://{self.host}:{self.port}"
        tls = [self._certs.server.key, self._certs.server.cert] if self._certs else ["--no-tls"]
        program = find_program("nghttpd", "nghttp2-server")
        return [program, "-a", self.host, "-d", self.root, *self._arguments, self.port, *tls]
