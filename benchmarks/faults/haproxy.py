"""HAProxy as a sidecar: plain HTTP in, and TLS out to the replicas."""

from tests.servers.process import Server, find_program

#: It has active and passive checks, retries elsewhere whatever can be retried, and has timeouts
#: fitted to these replicas. Tighter ones fail calls to healthy replicas on a busy machine.
CONFIG = """
global
    nbthread 1
    maxconn 2000
defaults
    mode http
    timeout connect 250ms
    timeout client 30s
    timeout server 1s
    timeout check 100ms
    retries 3
    option redispatch 1
    retry-on all-retryable-errors
listen replicas
    bind {host}:{port}
    balance leastconn
    http-reuse always
    option httpchk GET /health
    default-server ssl verify required ca-file {ca} verifyhost localhost
    default-server check inter {interval}ms fall 2 rise 2
    default-server observe layer7 error-limit 3 on-error mark-down
"""


class HAProxy(Server):
    def __init__(self, addresses, ca):
        super().__init__()
        self._addresses, self._ca = addresses, ca

    def command(self):
        self.url = f"http://{self.host}:{self.port}"
        # Each check is a handshake, and all the replicas share one process, which must keep up.
        interval = max(500, 100 * len(self._addresses))
        config = CONFIG.format(host=self.host, port=self.port, ca=self._ca, interval=interval)
        config += "".join(f"    server r{n} {each}\n" for n, each in enumerate(self._addresses))
        return [find_program("haproxy", "haproxy"), "-db", "-f", self.write("haproxy.cfg", config)]
