"""A throwaway certificate authority and what it has issued."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

NAMES = ("localhost", "127.0.0.1", "::1")


class KeyPair(NamedTuple):
    """Two paths, in the form that ``cert=`` and ``load_cert_chain`` take."""

    cert: str
    key: str


class Certificates:
    """``ca`` is a path. ``server``, ``client_a``, ``client_b`` and ``untrusted`` are key pairs.

    ``untrusted`` has the server's names, but comes from an authority that nobody trusts.
    """

    def __enter__(self):
        # trustme and ssl are imported late, so that importing this module may precede patching.
        import trustme

        self.directory = Path(tempfile.mkdtemp(prefix="greenpool-certificates-"))
        self._authority = trustme.CA()
        self.ca = str(self.directory / "ca.pem")
        self._authority.cert_pem.write_to_path(self.ca)
        self.server = self.issue("server", *NAMES)
        self.client_a = self.issue("client-a", "client-a.test")
        self.client_b = self.issue("client-b", "client-b.test")
        self.untrusted = self._save("untrusted", trustme.CA().issue_cert(*NAMES))
        return self

    def __exit__(self, *exc_info):
        shutil.rmtree(self.directory)

    def issue(self, common_name, *names, **options):
        """A trusted key pair for ``names``. ``options`` go to trustme, such as ``not_after``."""
        leaf = self._authority.issue_cert(*names, common_name=common_name, **options)
        return self._save(common_name, leaf)

    def issue_through_intermediate(self):
        """A key pair for the server's names, and the path of the intermediate that signed it."""
        intermediate = self._authority.create_child_ca()
        path = str(self.directory / "intermediate.pem")
        intermediate.cert_pem.write_to_path(path)
        return self._save("below-intermediate", intermediate.issue_cert(*NAMES)), path

    def server_context(self, pair=None, *, alpn=()):
        """A cooperative context that serves ``pair``, by default the trusted certificate."""
        from gevent import ssl

        from greenpool.wire.error_queue import isolate

        class Context(ssl.SSLContext):
            def wrap_socket(self, *args, **kwargs):
                sock = super().wrap_socket(*args, **kwargs)
                isolate(sock)  # or one client that hangs up fails the handlers of others
                return sock

        context = Context(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*(pair or self.server))
        if alpn:
            context.set_alpn_protocols(alpn)
        return context

    def client_context(self, pair=None):
        """A cooperative context that trusts only ``ca``, and presents ``pair`` if given."""
        from gevent import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.ca)
        if pair:
            context.load_cert_chain(*pair)
        return context

    def _save(self, name, leaf):
        pair = KeyPair(str(self.directory / f"{name}.pem"), str(self.directory / f"{name}.key"))
        leaf.cert_chain_pems[0].write_to_path(pair.cert)
        leaf.private_key_pem.write_to_path(pair.key)
        return pair
