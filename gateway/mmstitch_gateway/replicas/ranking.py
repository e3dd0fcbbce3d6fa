"""Rendezvous hashing: every gateway ranks the replicas alike, with no state shared."""

from collections.abc import Iterable

import xxhash


def rank(key: str, addresses: Iterable[str]) -> list[str]:
    """The addresses, the owner of `key` first. One that comes or goes moves only its own keys."""
    return sorted(addresses, key=lambda address: xxhash.xxh3_64_digest(f"{address} {key}".encode()))
