"""Which addresses are on the public internet, for downloads from hosts that nobody listed."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from mmstitch.runtime.priority import FairThreads

_LOOKUPS = 32
_SPARE_LOOKUPS = 8
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """False for a private, loopback, link-local or reserved address, however it is spelled."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    if address in _NAT64:
        return is_public(IPv4Address(address.packed[-4:]))
    if inside := address.ipv4_mapped or address.sixtofour:
        return is_public(inside)
    return address in _GLOBAL_UNICAST and address.is_global


class PublicResolver:
    """Looks up the names that callers choose, on threads at which namespaces take turns.

    The event loop runs only two lookups at a time, and it finds the peers with them. So two names
    whose name servers do not answer would hold up everyone.
    """

    def __init__(self) -> None:
        self._threads = FairThreads(_LOOKUPS, "dns", spare=_SPARE_LOOKUPS)

    async def resolve(self, host: str, namespace: str) -> list[str]:
        """A host's addresses, or none if any is not public. Raises OSError for an unknown host.

        Dial these, and not the name: a second lookup could give another answer.
        """
        lookup = asyncio.create_task(self._threads.run(namespace, _addresses, host))
        try:
            addresses = await asyncio.shield(lookup)
        finally:
            lookup.cancel()  # a running lookup cannot be stopped, and nobody waits for its end
        return addresses if all(is_public(ip_address(address)) for address in addresses) else []


def _addresses(host: str) -> list[str]:
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in records))
