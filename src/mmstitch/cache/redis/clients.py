"""From a URL to a client of a standalone Redis, a Sentinel group or a Cluster.

Timeouts, retries and pool sizes are all set here, because redis-py's defaults differ by version
and by constructor.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import ConnectionPool, Redis, RedisCluster, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from mmstitch.errors import SetupError

MAX_CONNECTIONS = 128  # to one server
_TLS_OPTIONS = {
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
}
_OTHER_OPTIONS = {"username", "password", "db", "sentinel_username", "sentinel_password"}
_FORMS = (
    "--redis-url is redis://HOST:PORT, unix://PATH, redis+cluster://HOST:PORT,... or "
    "redis+sentinel://HOST:PORT,.../NAME, with rediss for TLS; a password in it is percent-encoded"
)


class RedisClient:
    """A blocking client of any of the three set-ups. Thread-safe."""

    def __init__(
        self,
        create: Callable[[], Any],
        sentinels: Sequence[Redis] = (),
        *,
        is_cluster: bool = False,
    ) -> None:
        self.is_cluster = is_cluster
        self._create = create
        self._sentinels = sentinels
        self._client: Any = None
        self._lock = threading.Lock()

    @property
    def commands(self) -> Any:
        """A Redis or a RedisCluster. They share their commands, but no usable base class."""
        # Made at its first use, because a RedisCluster connects to its nodes when it is made.
        with self._lock:
            if self._client is None:
                self._client = self._create()
            return self._client

    def server_of(self, key: str) -> Any:
        """The client of the one server that holds `key`."""
        client = self.commands
        if isinstance(client, RedisCluster):
            return client.get_redis_connection(client.get_node_from_key(key))
        return client

    def primaries(self) -> list[Any]:
        """A client of each server that takes writes."""
        client = self.commands
        if isinstance(client, RedisCluster):
            return [client.get_redis_connection(node) for node in client.get_primaries()]
        return [client]

    def node_name(self, key: str) -> str | None:
        """In a cluster, the node that was last known to hold `key`. It does no I/O."""
        if self.is_cluster and self._client is not None:
            with suppress(RedisClusterException, LookupError):
                if node := self._client.get_node_from_key(key):
                    return str(node.name)
        return None

    def close(self) -> None:
        for client in filter(None, (self._client, *self._sentinels)):
            client.close()


def connect(url: str, password: str | None, timeout_seconds: float) -> RedisClient:
    """A client for a --redis-url. It opens no connection until the first command."""
    try:
        return _connect(url.strip(), password, timeout_seconds)
    except ValueError:
        raise SetupError(_FORMS) from None  # the library's own message may quote the password


def _connect(url: str, password: str | None, timeout_seconds: float) -> RedisClient:
    scheme, _, rest = url.partition("://")
    transport, _, topology = scheme.lower().partition("+")
    parts = urlsplit(f"{transport}://{rest}")
    credentials, _, hosts = parts.netloc.rpartition("@")
    options = _url_options(transport, credentials, parts.query)
    sentinel_options = {}
    for name in ("username", "password"):
        if f"sentinel_{name}" in options:
            sentinel_options[name] = options.pop(f"sentinel_{name}")
    if password:
        options["password"] = password
    options |= {
        "socket_timeout": timeout_seconds,
        "socket_connect_timeout": timeout_seconds,
        # One retry replaces a pooled connection that a restart or a failover has closed.
        "retry": Retry(NoBackoff(), 1),
        "max_connections": MAX_CONNECTIONS,
        "protocol": 2,
    }
    if not topology and (hosts or transport == "unix"):
        pool = ConnectionPool.from_url(f"{transport}://{hosts}{parts.path}", **options)
        return RedisClient(partial(Redis.from_pool, pool))
    if transport not in ("redis", "rediss"):
        raise ValueError
    options["ssl"] = transport == "rediss"
    if topology == "cluster":
        return _cluster_client(hosts, options)
    if topology == "sentinel":
        return _sentinel_client(hosts, parts.path, options, sentinel_options)
    raise ValueError


def _url_options(transport: str, credentials: str, query: str) -> dict[str, Any]:
    """redis-py's options, from a URL's user, password and query."""
    # Without hosts and path: redis-py would refuse a list of hosts, and take a name for a database.
    options: dict[str, Any] = dict(parse_url(f"redis://{credentials}@?{query}"))
    allowed = _OTHER_OPTIONS | _TLS_OPTIONS if transport == "rediss" else _OTHER_OPTIONS
    if unknown := sorted(options.keys() - allowed):
        raise SetupError(f"--redis-url: {unknown[0]!r} is not an option of {transport}://")
    return options


def _cluster_client(hosts: str, options: dict[str, Any]) -> RedisClient:
    seeds = [_address(host, 6379) for host in hosts.split(",")]
    # The seeds are kept, so that a cluster whose nodes all moved is found again by name.
    options = options | {"dynamic_startup_nodes": False, "require_full_coverage": False}

    def create() -> RedisCluster:
        nodes = [ClusterNode(host, port) for host, port in seeds]
        return RedisCluster(startup_nodes=nodes, **options)

    return RedisClient(create, is_cluster=True)


def _sentinel_client(
    hosts: str, path: str, options: dict[str, Any], sentinel_options: dict[str, Any]
) -> RedisClient:
    """`path` is /NAME or /NAME/DATABASE. `options` are for the primary."""
    name, _, database = path.strip("/").partition("/")
    if not name:
        raise ValueError
    addresses = [_address(host, 26379) for host in hosts.split(",")]
    # A share of the time each, so that one sentinel that hangs leaves time to ask the next.
    seconds_each = options["socket_timeout"] / (len(addresses) + 1)
    shared = {key: value for key, value in options.items() if key.startswith(("ssl", "protocol"))}
    sentinel_options = {
        **sentinel_options,
        **shared,
        "socket_timeout": seconds_each,
        "socket_connect_timeout": seconds_each,
        "retry": Retry(NoBackoff(), 0),
    }
    group: Any = Sentinel(addresses, sentinel_kwargs=sentinel_options)
    options = {"db": int(database or 0)} | options
    return RedisClient(partial(group.master_for, unquote(name), **options), group.sentinels)


def _address(text: str, default_port: int) -> tuple[str, int]:
    parts = urlsplit(f"//{text.strip()}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or default_port
