"""The least that a client on greenpool's pool could do, to show how far tuning could go."""

import math
from time import monotonic

from greenpool.http import Request, Response
from greenpool.http.headers import merge
from greenpool.wire.origins import encode_target, origin_of

_new = object.__new__


class FlatClient:
    """Makes a GET in one function, which checks the path and headers and gives a ``Response``.

    It has no redirects, resends, middleware, cookies, auth, decoding or errors of its own.
    """

    def __init__(self, client):
        self._pools, self._origin = client.pool, origin_of(client.base_url)
        self._lines, self._timeout = client.headers.lines, float(client.timeout)

    def get(self, url, *, headers):
        request, started = _new(Request), monotonic()
        request.deadline = deadline = started + self._timeout
        request._method = "GET"
        request.origin = origin = self._origin
        request._target = target = encode_target(url)
        request._lines = lines = self._lines.copy()
        merge(lines, headers)
        fields = origin.host_field + "".join(lines.values())
        pool = self._pools.pool_for(origin.key)
        token = pool.borrow(math.inf, None, deadline, False, None)
        try:
            raw, borrowed = token.raw, monotonic()
            raw.exchange.send("GET", target, fields, None, None, deadline)
            reply, answered = raw.exchange.receive(), monotonic()
            response = _new(Response)
            response.status_code, response.peer = reply.status, raw.peer
            response._request, response._reply = request, reply
            response._content = reply.read_all(math.inf, deadline)
            response._times = (borrowed - started, answered - borrowed, monotonic() - answered)
            return response
        finally:
            pool.restore(token)
