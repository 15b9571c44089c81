"""Redis over TCP, TLS and a Unix socket, and as a cluster node or a sentinel."""

from tests.servers.process import Server, find_program


class Redis(Server):
    """Listens at ``uri``, ``ipv6_uri``, ``tls_uri`` and ``unix_uri``, and saves nothing.

    ``url``, ``tls_url`` and ``unix_uri`` are for redis-py. ``lines`` are added to its settings.
    """

    port_names = ("port", "tls_port")

    def __init__(self, certs, *lines):
        super().__init__()
        self._lines = lines
        self._certs = certs

    def command(self):
        self.address = (self.host, self.port)
        self.unix_path = str(self.directory / "redis.sock")
        self.uri = f"tcp://{self.host}:{self.port}"
        self.ipv6_uri = f"tcp://[::1]:{self.port}"
        self.tls_uri = f"tls://{self.host}:{self.tls_port}"
        self.unix_uri = f"unix://{self.unix_path}"
        self.url = f"redis://{self.host}:{self.port}"
        self.tls_url = f"rediss://{self.host}:{self.tls_port}"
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
            enable-debug-command local
            repl-diskless-sync-delay 0
        """
        config += "\n".join(line.format(self) for line in self._lines)
        return [find_program("redis-server", "redis-server"), self.write("redis.conf", config)]

    def is_ready(self):
        return "ready to accept connections" in self.log().lower()


class ClusterNode(Redis):
    """One node, which has no slots and has met nobody."""

    port_names = (*Redis.port_names, "bus_port")

    def __init__(self, certs):
        super().__init__(certs, "cluster-enabled yes", "cluster-port {0.bus_port}")


class Sentinel(Server):
    """Watches ``master`` under the name ``service``, and can decide on a failover alone."""

    service = "main"

    def __init__(self, master):
        super().__init__()
        self._master = master

    def command(self):
        self.address = (self.host, self.port)
        config = f"""
            bind {self.host}
            port {self.port}
            sentinel monitor {self.service} {self._master.host} {self._master.port} 1
            sentinel down-after-milliseconds {self.service} 1000
            sentinel failover-timeout {self.service} 2000
        """
        program = find_program("redis-server", "redis-server")
        return [program, self.write("sentinel.conf", config), "--sentinel"]
