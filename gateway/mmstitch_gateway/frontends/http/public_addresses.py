"""Which addresses are on the public internet, for downloads from hosts that nobody listed."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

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


async def resolve_public(host: str) -> list[str]:
    """A host's addresses, or none if any is not public. Raises OSError for an unknown host.

    Dial these, and not the name: a second lookup could give another answer.
    """
    records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in records))
    return addresses if all(is_public(ip_address(address)) for address in addresses) else []
