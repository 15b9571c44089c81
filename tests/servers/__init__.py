"""Real servers on loopback for tests and benchmarks. Each is a context manager."""

from tests.servers.certificates import Certificates
from tests.servers.nghttpd import Nghttpd
from tests.servers.nginx import Nginx
from tests.servers.process import ServerMissing
from tests.servers.redis import Redis
from tests.servers.tinyproxy import Tinyproxy

__all__ = ["Certificates", "Nghttpd", "Nginx", "Redis", "ServerMissing", "Tinyproxy"]
