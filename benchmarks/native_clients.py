"""The fastest HTTP clients that Python has, both written in native code, as peers."""

import asyncio

import gevent
import pycurl
import uvloop
from gevent.hub import Waiter
from pyreqwest.client import ClientBuilder


class CurlMulti:
    """pycurl's multi interface, driven by gevent's event loop, with its easy handles reused."""

    def __init__(self, url):
        self._url = url
        self._loop = gevent.get_hub().loop
        self._watchers = {}
        self._timer = None
        self._spare = []
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._set_timer)

    def get(self, path, headers=None, wanted=None):
        """Return the body, or the header named ``wanted`` and the body."""
        easy = self._spare.pop() if self._spare else self._new_handle()
        easy.setopt(pycurl.URL, self._url + path)
        if headers:
            easy.setopt(pycurl.HTTPHEADER, [f"{name}: {value}" for name, value in headers.items()])
        else:
            easy.unsetopt(pycurl.HTTPHEADER)
        easy.waiter = Waiter()
        self._multi.add_handle(easy)
        easy.waiter.get()
        body = b"".join(easy.pieces)
        easy.pieces.clear()
        # libcurl keeps this one header itself, which spares it a callback for every line.
        assert wanted in (None, "content-type")
        result = (easy.getinfo(pycurl.CONTENT_TYPE), body) if wanted else body
        self._spare.append(easy)
        return result

    def _new_handle(self):
        easy = pycurl.Curl()
        easy.pieces = []
        easy.setopt(pycurl.WRITEFUNCTION, easy.pieces.append)
        easy.setopt(pycurl.PROXY, "")
        easy.setopt(pycurl.NOSIGNAL, 1)
        return easy

    def _watch(self, what, descriptor, _multi, _data):
        if watcher := self._watchers.pop(descriptor, None):
            watcher.close()
        if what != pycurl.POLL_REMOVE:  # libcurl and gevent number reading and writing alike
            watcher = self._watchers[descriptor] = self._loop.io(descriptor, what)
            watcher.start(self._act, descriptor, what)

    def _set_timer(self, milliseconds):
        if self._timer is not None:
            self._timer.close()
        self._timer = None if milliseconds < 0 else self._loop.timer(milliseconds / 1000)
        if self._timer is not None:
            self._timer.start(self._act, pycurl.SOCKET_TIMEOUT, 0)

    def _act(self, descriptor, events):
        self._multi.socket_action(descriptor, events)
        _, done, failed = self._multi.info_read()
        for easy in done:
            self._multi.remove_handle(easy)
            easy.waiter.switch(None)
        for easy, number, message in failed:
            self._multi.remove_handle(easy)
            easy.waiter.throw(pycurl.error(number, message))


class Reqwest:
    """pyreqwest on uvloop. Its own threads' CPU time counts, as it is the process's."""

    def __init__(self):
        self._loop = uvloop.new_event_loop()
        self.client = ClientBuilder().no_proxy().http1_only().build()

    def batch(self, call, expected, total, tasks):
        """A contender that shares ``total`` awaited calls among ``tasks``, and checks each."""

        async def share(first):
            for number in range(first, total, tasks):
                if await call(number) != expected:
                    raise AssertionError("a wrong reply")

        async def everything():
            await asyncio.gather(*map(share, range(tasks)))
            return total

        return lambda: self._loop.run_until_complete(everything())
