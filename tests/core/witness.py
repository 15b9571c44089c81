"""A maker whose connections yield in every hook that may, and note each promise that is broken."""

import gevent

from greenpool.hubs import FOREVER
from greenpool.testing import MockConnection, MockMaker

CONNECT_TIMEOUT = 1


def pause(seconds):
    if seconds:
        gevent.sleep(min(seconds, FOREVER))


class Witness(MockConnection):
    #: Loans that have begun and whose reset has not ended, plus a ping in flight.
    users = 0
    #: Why it must never be lent again.
    ban = None
    was_lent = gone = abandoned = False
    #: It may die in silence, which a dormant pool finds out only by polling.
    reports_death = False

    def lend(self):
        expect = self.maker.expect
        expect(self.alive, "a dead connection was lent")
        expect(not self.ban, f"a connection was lent though {self.ban}")
        expect(self.users < self.maker.max_borrowers, "a connection had too many users")
        self.users += 1
        self.was_lent = True
        return self

    def reset(self, raw, error):
        self._finish_use(self.maker.reset_time)
        if error is not None:
            self.ban = "its loan was interrupted"
        return error is None

    def ping(self):
        self.maker.expect(not (self.users or self.closed), "a busy connection was pinged")
        self.users += self.maker.max_borrowers
        self._finish_use(self.maker.ping_time, self.maker.max_borrowers)
        return self.alive

    def close(self):
        expect = self.maker.expect
        expect(not (self.users or self.abandoned), "a connection was closed while in use")
        expect(not self.closed, "a connection was closed twice")
        super().close()
        try:
            pause(self.maker.close_time)
        finally:
            self.gone = True

    def _finish_use(self, seconds, users=1):
        try:
            pause(seconds)
        except BaseException:
            self.ban = "a hook was interrupted"
            raise
        finally:
            self.users -= users


class WitnessMaker(MockMaker):
    """A pool logs what a hook raises, so broken promises are kept in ``violations`` instead."""

    reset_time = ping_time = close_time = 0

    def __init__(self, loop, **settings):
        super().__init__(Witness, **settings)
        self.loop = loop
        self.violations = []
        #: The greenlet of each connect that is running, and when it began.
        self.running = {}
        self.before_connect = list

    def expect(self, condition, otherwise):
        if not condition:
            self.violations.append(otherwise)

    def make_connection(self, uri):
        self.before_connect()
        began = self.running[gevent.getcurrent()] = self.loop.time
        try:
            connection = super().make_connection(uri)
        finally:
            del self.running[gevent.getcurrent()]
        connection.maker, connection.began, connection.made = self, began, self.loop.time
        if connection.made - began > CONNECT_TIMEOUT:
            connection.ban = "it came late"
        return connection

    def heal(self):
        self.connect_time = self.reset_time = self.ping_time = self.close_time = 0
        self.error = None
