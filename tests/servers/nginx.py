"""nginx, speaking HTTP/1.1 and HTTP/2 with and without TLS.

==================  =====================================================================
``url``             plain HTTP/1.1
``https_url``       TLS, offering h2 and http/1.1
``https_h1_url``    TLS, HTTP/1.1 only
``h2c_url``         HTTP/2 in clear text, by prior knowledge
``mtls_url``        as ``https_url``, requiring a client certificate; ``/`` is its subject
``untrusted_url``   as ``https_url``, with a certificate that nobody trusts
==================  =====================================================================

Each has a port to match (``port``, ``https_port``, ...), and serves the same paths:

==================  =====================================================================
``/``, any other    ``SMALL_BODY``
``/echo-uri/...``   the request's URI
``/connection``     the connection's serial number
``/protocol``       ``HTTP/1.1`` or ``HTTP/2.0``
``/files/<name>``   ``file_content(name)``, for ``64k``, ``1m`` and ``10m``
``/gzip``           ``LARGE_JSON``, compressed if the request accepts gzip
``/chunked``        ``LARGE_JSON``, with no Content-Length
``/headers``        ``SMALL_BODY`` with ``MANY_HEADERS``
``/cookies``        sets ``first=1`` and ``second=2``; the body is the Cookie header sent
``/redirect``       302 to ``/``
``/upload``         reads a body of any size, then answers with its length
``/small-upload``   413 at once for a body over 1 KiB
==================  =====================================================================
"""

from tests.servers import content
from tests.servers.process import Server, find_program

# Name prefix: the scheme and the parameters of the listen directive.
LISTENERS = {
    "": ("http", ""),
    "https_": ("https", "ssl http2"),
    "https_h1_": ("https", "ssl"),
    "h2c_": ("http", "http2"),
    "mtls_": ("https", "ssl http2"),
    "untrusted_": ("https", "ssl http2"),
}

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr warn;
events { worker_connections 16384; }
http {
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    log_format brief '$connection $status $request';
    access_log %(access_log)s;
    root www;
    default_type application/json;
    sendfile on;
    absolute_redirect off;
    client_max_body_size 0;
    client_body_buffer_size 2m;
    keepalive_requests %(keepalive_requests)d;
    keepalive_timeout 300s;
    ssl_protocols TLSv1.2 TLSv1.3;
    server {
        listen unix:%(directory)s/sink.sock;
        access_log off;
        return 200 $http_x_received;
    }
    %(servers)s
}
"""

LOCATIONS = """
location / { return 200 '%(small_body)s'; }
location /echo-uri/ { default_type text/plain; return 200 $request_uri; }
location = /connection { return 200 $connection; }
location = /protocol { default_type text/plain; return 200 $server_protocol; }
location /files/ { default_type application/octet-stream; }
location = /gzip { gzip on; gzip_types *; gzip_proxied any; try_files /large =404; }
# A filter that may change the body makes nginx drop Content-Length.
location = /chunked { ssi on; ssi_types *; try_files /large =404; }
location = /headers { %(many_headers)s return 200 '%(small_body)s'; }
location = /cookies {
    default_type text/plain;
    add_header Set-Cookie "first=1; Path=/";
    add_header Set-Cookie "second=2; Path=/; Expires=Fri, 01 Jan 2100 00:00:00 GMT; HttpOnly";
    return 200 $http_cookie;
}
location = /redirect { return 302 /; }
# "return" answers before the body has arrived, whereas proxying reads all of it first.
location = /upload {
    proxy_pass http://unix:%(directory)s/sink.sock:/;
    proxy_pass_request_headers off;
    proxy_pass_request_body off;
    proxy_set_header Content-Length "";
    proxy_set_header X-Received $content_length;
}
location = /small-upload { client_max_body_size 1k; return 200 '%(small_body)s'; }
"""


class Nginx(Server):
    """One nginx process. ``locations`` is extra configuration for every server block."""

    port_names = tuple(f"{prefix}port" for prefix in LISTENERS)

    def __init__(self, certs, *, keepalive_requests=100_000_000, access_log=False, locations=""):
        super().__init__()
        self._certs = certs
        self._keepalive_requests = keepalive_requests
        self._access_log = access_log
        self._locations = locations

    def requests(self):
        """With ``access_log=True``, a line per request: connection, status and request line."""
        return (self.directory / "access.log").read_text().splitlines()

    def prepare(self):
        self.root = self.directory / "www"
        content.write_files(self.root)
        (self.root / "large").write_bytes(content.LARGE_JSON)

    def command(self):
        (self.directory / "sink.sock").unlink(missing_ok=True)  # A failed start leaves it behind.
        for prefix, (scheme, _) in LISTENERS.items():
            port = getattr(self, f"{prefix}port")
            setattr(self, f"{prefix}url", f"{scheme}://{self.host}:{port}")
        config = CONFIG % {
            "access_log": "access.log brief" if self._access_log else "off",
            "keepalive_requests": self._keepalive_requests,
            "directory": self.directory,
            "servers": "\n".join(map(self._server_block, LISTENERS)),
        }
        path = self.write("nginx.conf", config)
        return [find_program("nginx", "nginx-light"), "-p", self.directory, "-c", path]

    def _server_block(self, prefix):
        port = getattr(self, f"{prefix}port")
        pair = self._certs.untrusted if prefix == "untrusted_" else self._certs.server
        headers = (f"add_header {name} {value};" for name, value in content.MANY_HEADERS.items())
        lines = [
            f"listen {self.host}:{port} {LISTENERS[prefix][1]} backlog=4096;",
            f"ssl_certificate {pair.cert};",
            f"ssl_certificate_key {pair.key};",
            LOCATIONS
            % {
                "small_body": content.SMALL_BODY.decode(),
                "many_headers": " ".join(headers),
                "directory": self.directory,
            },
            self._locations,
        ]
        if prefix == "mtls_":
            lines += [
                f"ssl_client_certificate {self._certs.ca};",
                "ssl_verify_client on;",
                "location = / { default_type text/plain; return 200 $ssl_client_s_dn; }",
            ]
        return "\n".join(["server {", *lines, "}"])
