"""The user class, and how its attributes become a session."""

import math
from collections.abc import Callable, Mapping
from ssl import SSLContext
from typing import Any, Literal
from weakref import WeakKeyDictionary

from gevent import Greenlet
from gevent.pool import Group
from locust import FastHttpUser, User
from locust.env import Environment
from locust.exception import StopTest

from greenpool.core.options import PoolOptions, check_count, check_seconds
from greenpool.integrations.locust.pools import Blueprint, Pools
from greenpool.integrations.locust.session import GreenpoolSession
from greenpool.wire.private.locust import USERS
from greenpool.wire.tls import Cert, Verify

USERS.require()

#: By the user class, or by the ``client_pool`` or ``pool_manager`` that they stand in for.
_shared: WeakKeyDictionary[object, Pools] = WeakKeyDictionary()
_blueprints: WeakKeyDictionary[type, Blueprint] = WeakKeyDictionary()
_contexts: WeakKeyDictionary[type, SSLContext] = WeakKeyDictionary()


class GreenpoolUser(User):
    """Takes the place of ``HttpUser`` or ``FastHttpUser``. Each has its own cookies and pool."""

    abstract = True

    #: Connections that one user may have to one origin.
    concurrency: int = 10
    #: If set, this class's users in one worker share this many connections to each origin.
    shared_pool: int | None = None
    #: Any further options for the pool, such as ``max_lifetime`` or ``listener``.
    pool_options: PoolOptions | None = None
    http2: bool | Literal["prior-knowledge"] = False
    #: ``True`` for the system's authorities, a CA file or folder, an ``SSLContext``, or ``False``.
    verify: Verify = True
    #: A client certificate: a file, or a pair of certificate and key.
    cert: Cert | None = None
    #: Seconds for a whole request, and for a connect.
    network_timeout: float = 60.0
    connection_timeout: float = 60.0
    default_headers: Mapping[str, Any] | None = None
    max_redirects: int = 30
    #: Further tries for a request that was never sent, or a GET or HEAD that got no reply.
    max_retries: int = 0

    # What FastHttpUser and HttpUser have in place of some of the above.
    insecure: bool | None = None
    ssl_context_factory: Callable[..., SSLContext] | None = None
    proxy_host: str | None = None
    proxy_port: int | None = None
    client_pool: Any = None
    pool_manager: Any = None

    # Locust's own, which need only a ``client``.
    rest = FastHttpUser.rest
    rest_ = FastHttpUser.rest_
    _callstack_regex = FastHttpUser._callstack_regex

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if self.host is None:
            raise StopTest("no host: set `host` on the user class, or pass --host")
        self.client = client = GreenpoolSession(self.host, self, self._find_pools())
        self._session = client  # a subclass may wrap ``client``, or replace it
        client.verify = self._find_verify()
        client.cert = self.cert
        client.timeout = check_seconds("network_timeout", self.network_timeout)
        client.max_redirects = self.max_redirects
        check_count("max_retries", self.max_retries)
        client.max_retries = self.max_retries
        if self.default_headers:
            client.headers.update(self.default_headers)
        if self.proxy_host:
            client.proxies["all"] = f"http://{self.proxy_host}:{self.proxy_port or 80}"

    def start(self, group: Group) -> Greenlet:  # type: ignore[type-arg]  # generic only in stubs
        """Start the user. However it ends, its connections are closed after ``on_stop``."""
        greenlet: Greenlet[..., None] = super().start(group)
        greenlet.link(self._session._user_ended)
        return greenlet

    def _find_pools(self) -> Pools:
        key: object
        size: float
        if self.shared_pool is not None:
            check_count("shared_pool", self.shared_pool, least=1)
            key, size = type(self), self.shared_pool
        elif self.client_pool is not None:
            key, size = self.client_pool, self.client_pool.client_args.get("concurrency", 1)
        elif self.pool_manager is not None:
            key, given = self.pool_manager, self.pool_manager.connection_pool_kw
            size = given.get("maxsize", 1) if given.get("block") else math.inf
        else:
            check_count("concurrency", self.concurrency, least=1)
            return self._new_pools(self.concurrency, shared=False)
        if key not in _shared:
            _shared[key] = self._new_pools(size, shared=True)
        return _shared[key]

    def _new_pools(self, size: float, *, shared: bool) -> Pools:
        options = {
            "http2": self.http2,
            "connect_timeout": check_seconds("connection_timeout", self.connection_timeout),
            "max_size": size,
            "load_test": True,
            # A connection lasts as long as the server lets it, as with Locust's own users:
            # reconnects of the pool's making would change the load.
            "max_lifetime": math.inf,
            "idle_timeout": math.inf,
            **(self.pool_options or {}),
        }
        blueprint = _blueprints.get(type(self))
        if blueprint is None or blueprint.options != options:
            blueprint = _blueprints[type(self)] = Blueprint(options)
        return Pools(blueprint, shared=shared)

    def _find_verify(self) -> Verify:
        if self.ssl_context_factory is None:
            return False if self.insecure else self.verify
        if self.shared_pool is None and self.client_pool is None and self.pool_manager is None:
            return self._new_context(self.ssl_context_factory)
        # Users share connections only if they share a context.
        if type(self) not in _contexts:
            _contexts[type(self)] = self._new_context(self.ssl_context_factory)
        return _contexts[type(self)]

    def _new_context(self, factory: Callable[..., SSLContext]) -> SSLContext:
        """As with FastHttpUser, ``insecure`` then decides whether the host's name is checked."""
        context = factory()
        if self.insecure is not None:
            context.check_hostname = not self.insecure
        return context
