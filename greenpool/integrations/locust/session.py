"""A user's ``self.client``: it makes requests and reports them to Locust."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from time import monotonic, time
from typing import Any
from weakref import finalize

import gevent
from locust import User

from greenpool.http import ClientClosed, InvalidRequest, RequestError, Response
from greenpool.hubs import post
from greenpool.integrations.locust.errors import bad_status, has_malformed_host
from greenpool.integrations.locust.pools import Pools
from greenpool.integrations.locust.response import FailedResponse, LocustResponse, describe_request
from greenpool.integrations.locust.sender import Sender, without_login

#: The name and type of the row in Locust's statistics that holds the waits for a connection.
WAIT_ROW = ("(waiting for a connection)", "WAIT")

#: In milliseconds. A borrow that takes less found a connection ready.
_SHORTEST_WAIT = 1.0


class _Unfinished:
    """What a session has under way. It is kept apart, as a session's attributes are slow to set."""

    def __init__(self) -> None:
        #: A task's own greenlets may make requests, and may outlive the user.
        self.requests = 0
        self.user_ended = False
        #: A dictionary, which the collector need not visit while it is empty.
        self.streams: dict[Response, None] = {}


class GreenpoolSession(Sender):
    """Has the methods and attributes of Locust's ``HttpSession`` and ``FastHttpSession``."""

    #: The name for requests that give none.
    request_name: str | None = None

    def __init__(self, base_url: str, user: User, pools: Pools) -> None:
        super().__init__(base_url, pools)
        self.user = user
        self.request_event = user.environment.events.request
        self._unfinished = _Unfinished()

    def request(
        self,
        method: str,
        url: str,
        name: str | None = None,
        catch_response: bool = False,
        context: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> LocustResponse:
        """Make a request and report it. Yields. One that fails has status 0, and does not raise.

        ``options`` are those of :meth:`greenpool.http.Client.request`, and ``verify``, ``cert``
        and ``proxies``.
        """
        start_time = time()
        started = monotonic()
        if type(url) is not str and isinstance(url, bytes):
            url = url.decode()
        unfinished = self._unfinished
        unfinished.requests += 1
        try:
            response: Any = self._send(method, url, options)
        except RequestError as error:
            response = self._recover(error, method, url, options, started)
        finally:
            unfinished.requests -= 1
            if unfinished.user_ended and not unfinished.requests:
                self._leave()
        seconds = monotonic() - started
        if type(response) is FailedResponse:
            length = 0
        else:
            failure = bad_status(response) if response.status_code >= 400 else None
            if options and options.get("stream"):
                length = _declared_length(response)
                response = self._adopt_stream(response)
            else:
                length = len(response.content)
            response.__class__ = LocustResponse
            response.error = failure
        response.connection_wait = wait = response.waited * 1000
        if wait >= _SHORTEST_WAIT:
            # Not an event, which would count as a request in the totals.
            self.user.environment.stats.get(*WAIT_ROW).log(wait, 0)
        response._event = self.request_event
        own_context = self.user.context()
        response.request_meta = meta = {
            "request_type": method,
            "name": name or self.request_name or (without_login(url) if "@" in url else url),
            "response_time": seconds * 1000,
            "response_length": length,
            "exception": response.error,
            "context": {**own_context, **context} if context else {**own_context},
            "start_time": start_time,
            "url": (response._history[0] if response._history else response).url,
        }
        if catch_response:
            response._catching = True
        else:
            self.request_event.fire(response=response, **meta)
        return response  # type: ignore[no-any-return]

    def get(self, url: str, **options: Any) -> LocustResponse:
        return self.request("GET", url, **options)

    def head(self, url: str, **options: Any) -> LocustResponse:
        options.setdefault("allow_redirects", False)
        return self.request("HEAD", url, **options)

    def options(self, url: str, **options: Any) -> LocustResponse:
        return self.request("OPTIONS", url, **options)

    def delete(self, url: str, **options: Any) -> LocustResponse:
        return self.request("DELETE", url, **options)

    def post(self, url: str, data: Any = None, json: Any = None, **options: Any) -> LocustResponse:
        return self.request("POST", url, data=data, json=json, **options)

    def put(self, url: str, data: Any = None, **options: Any) -> LocustResponse:
        return self.request("PUT", url, data=data, **options)

    def patch(self, url: str, data: Any = None, **options: Any) -> LocustResponse:
        return self.request("PATCH", url, data=data, **options)

    def iter_lines(self, url: str, method: str = "GET", **options: Any) -> Iterator[str]:
        """Make a streamed request, and give each line of the reply as text. Yields."""
        response = self.request(method, url, **{**options, "stream": True})
        response.raise_for_status()
        yield from response.iter_lines(decode_unicode=True)

    @contextmanager
    def rename_request(self, name: str) -> Iterator[None]:
        """Report the requests that are made in the block under ``name``."""
        previous, self.request_name = self.request_name, name
        try:
            yield
        finally:
            self.request_name = previous

    def close(self) -> None:
        """Close this user's streams and connections. A later request reconnects. May yield."""
        while streams := self._unfinished.streams:
            streams.popitem()[0].close()
        if self._unfinished.requests:  # a closed pool would refuse their redirects
            self._pools.renew(self)
        else:
            self._leave()

    def _leave(self) -> None:
        self._forget_clients()
        self._pools.leave(self)

    def _recover(
        self, error: RequestError, method: str, url: str, options: dict[str, Any], started: float
    ) -> Response:
        """Return a stand-in for a failed request, or raise if the server is not to blame."""
        if isinstance(error, ClientClosed):
            self._forget_clients()
            if error.sent:
                raise error
            try:  # the pool was closed on purpose, so the request gets a new one
                return self._send(method, url, options)
            except RequestError as next_error:
                return self._recover(next_error, method, url, options, started)
        url = self._full_url(url)
        if isinstance(error, InvalidRequest) and not has_malformed_host(url):
            raise error
        request = describe_request(method, url, self.headers, options)
        return FailedResponse(request, error, monotonic() - started)

    def _user_ended(self, greenlet: object) -> None:
        self._unfinished.user_ended = True
        self.close()

    def _adopt_stream(self, response: Response) -> Response:
        """Return a twin to hand out. The stream closes when that is dropped or the user stops."""
        twin, streams = copy(response), self._unfinished.streams
        streams[response] = None
        closer = finalize(twin, post, gevent.get_hub(), gevent.spawn, _end, response, streams)
        closer.atexit = False
        return twin


def _end(stream: Response, streams: dict[Response, None]) -> None:
    streams.pop(stream, None)
    stream.close()


def _declared_length(response: Response) -> int:
    length = response.headers.get("content-length", "")
    return int(length) if length.isdecimal() else 0
