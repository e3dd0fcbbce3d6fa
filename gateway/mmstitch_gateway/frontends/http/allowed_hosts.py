"""The hosts that --allowed-image-hosts lists."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import httpx

from mmstitch.errors import SetupError

DEFAULT_PORTS = {"http": 80, "https": 443}
_ANY_PUBLIC_HOST = "*"


@dataclass(frozen=True, kw_only=True)
class _AllowedHost:
    """One entry of the allow list."""

    name: str
    is_domain: bool  # then it allows the hosts under `name`, and not `name` itself
    port: int | None  # None allows any

    def matches(self, host: str, port: int) -> bool:
        if self.port not in (None, port):
            return False
        return host.endswith(f".{self.name}") if self.is_domain else host == self.name


class AllowList:
    """The hosts that images may come from: HOST or *.DOMAIN, with :PORT to allow only that."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.allows_any_public = _ANY_PUBLIC_HOST in entries
        self._entries = [_parse_entry(entry) for entry in entries if entry != _ANY_PUBLIC_HOST]

    def allows(self, url: httpx.URL) -> bool:
        """Whether its host is listed by name, and so may have any address."""
        if url.scheme not in DEFAULT_PORTS:
            return False
        host = host_of(url)
        port = url.port or DEFAULT_PORTS[url.scheme]
        return any(entry.matches(host, port) for entry in self._entries)


def host_of(url: httpx.URL) -> str:
    return url.raw_host.decode("ascii").lower().removesuffix(".")


def _parse_entry(entry: str) -> _AllowedHost:
    bare = entry.removeprefix("*.")
    with suppress(httpx.InvalidURL):
        url = httpx.URL(f"any://{bare}")
        if url.raw_host and not set(bare) & set("/*@?# "):
            return _AllowedHost(name=host_of(url), is_domain=bare != entry, port=url.port)
    raise SetupError(f"--allowed-image-hosts takes HOST, HOST:PORT, *.DOMAIN or *, not {entry!r}")
