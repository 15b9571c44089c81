"""Redis over TCP, TLS and a Unix socket."""

from tests.servers.process import Server, find_program


class Redis(Server):
    """Listens at ``uri``, ``ipv6_uri``, ``tls_uri`` and ``unix_uri``, and saves nothing."""

    port_names = ("port", "tls_port")

    def __init__(self, certs):
        super().__init__()
        self._certs = certs

    def command(self):
        self.address = (self.host, self.port)
        self.unix_path = str(self.directory / "redis.sock")
        self.uri = f"tcp://{self.host}:{self.port}"
        self.ipv6_uri = f"tcp://[::1]:{self.port}"
        self.tls_uri = f"tls://{self.host}:{self.tls_port}"
        self.unix_uri = f"unix://{self.unix_path}"
        config = f"""
            bind {self.host} -::1
            port {self.port}
            unixsocket "{self.unix_path}"
            tls-port {self.tls_port}
            tls-cert-file "{self._certs.server.cert}"
            tls-key-file "{self._certs.server.key}"
            tls-auth-clients no
            tcp-backlog 4096
            save ""
        """
        return [find_program("redis-server", "redis-server"), self.write("redis.conf", config)]

    def is_ready(self):
        return "ready to accept connections" in self.log().lower()
