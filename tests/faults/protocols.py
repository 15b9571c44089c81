"""Both ends of an echo exchange, for each maker. Importing this loads neither ssl nor urllib3."""

import gevent

from greenpool import makers


class Protocol:
    """To put another maker through the faults, subclass this and add it to ``PROTOCOLS``."""

    #: Without TLS, and with it.
    schemes = ()

    def maker(self, **settings):
        raise NotImplementedError

    def send(self, raw, word):
        raise NotImplementedError

    def receive(self, raw):
        raise NotImplementedError

    def set_timeout(self, raw, seconds):
        raise NotImplementedError

    def socket_of(self, raw):
        raise NotImplementedError

    def serve(self, sock, answer):
        """Reply to each request for a word with ``answer(word)``, until the client leaves."""
        raise NotImplementedError

    def exchange(self, raw, word):
        self.send(raw, word)
        reply = self.receive(raw)
        assert reply == word, f"asked for {word!r}, but got {reply!r}"

    def call(self, pool, word="hello", **limits):
        """Make one checked exchange on a loan of its own, and return the connection's address."""
        with pool.borrow(**limits) as token:
            self.exchange(token.raw, word)
            return token.connection.local_address

    def crowd(self, pool, count):
        """Make ``count`` calls at once, and return the addresses of their connections."""
        jobs = [gevent.spawn(self.call, pool, f"word{number}") for number in range(count)]
        return {job.get() for job in jobs}


class Lines(Protocol):
    schemes = ("tcp", "tls")

    def maker(self, **settings):
        return makers.SocketMaker(**settings)

    def send(self, raw, word):
        raw.sendall(f"{word}\n".encode())

    def receive(self, raw):
        if not (data := raw.recv(1024)):
            raise ConnectionError("the server hung up")
        return data.decode().removesuffix("\n")

    def set_timeout(self, raw, seconds):
        raw.settimeout(seconds)

    def socket_of(self, raw):
        return raw

    def serve(self, sock, answer):
        with sock.makefile("rb") as lines:
            for line in lines:
                self.send(sock, answer(line.decode().strip()))


class Http1(Protocol):
    schemes = ("http", "https")

    def maker(self, **settings):
        return makers.Urllib3Maker(**settings)

    def send(self, raw, word):
        raw.request("GET", f"/{word}")

    def receive(self, raw):
        return raw.getresponse().data.decode()

    def set_timeout(self, raw, seconds):
        raw.timeout = seconds

    def socket_of(self, raw):
        return raw.sock

    def serve(self, sock, answer):
        with sock.makefile("rb") as lines:
            for line in lines:
                if line.startswith(b"GET /"):
                    body = answer(line.split()[1][1:].decode()).encode()
                    sock.sendall(
                        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
                    )


PROTOCOLS = {"socket": Lines(), "urllib3": Http1()}
