"""An HTTP cache (RFC 9111) for image URLs, which keeps each file's hash in place of the file.

A conversation sends its earlier images' URLs again with every turn. The encoders have their
embeddings, so all that we need from a URL's server is that the file has not changed.

The caching libraries for HTTP clients store bodies, and so do not fit.
"""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from urllib.request import parse_http_list

from cachetools import LRUCache

Headers = Mapping[str, str]  # of a response, with names in lower case

_MAX_LINKS = 20_000
_MAX_HEADER_CHARACTERS = 256
_MAX_FRESH_SECONDS = 24 * 3600
_KEPT_HEADERS = ("cache-control", "expires", "etag", "last-modified")
_CONDITIONS = {"etag": "If-None-Match", "last-modified": "If-Modified-Since"}
_WEAK_ETAG = "W/"


@dataclass(frozen=True)
class KnownLink:
    """What a URL had when its server last answered."""

    sha256: str
    headers: Headers
    fresh_until: float  # on the monotonic clock

    @property
    def is_fresh(self) -> bool:
        """Whether its server allows its use without asking."""
        return time.monotonic() < self.fresh_until

    @property
    def conditions(self) -> dict[str, str]:
        """The request headers that make its server answer 304 if the file is the same."""
        return {
            ask: self.headers[name] for name, ask in _CONDITIONS.items() if name in self.headers
        }

    def is_confirmed_by(self, not_modified: Headers) -> bool:
        """Whether a 304 is about this file. A server may send one for any file that is older."""
        for name in _CONDITIONS:
            if name in self.headers and name in not_modified:
                ours = self.headers[name].removeprefix(_WEAK_ETAG)
                return ours == not_modified[name].removeprefix(_WEAK_ETAG)
        return True


class LinkCache:
    """The URLs that were downloaded lately. What one namespace fetched says nothing to another."""

    def __init__(self) -> None:
        self._links: LRUCache[tuple[str, bytes], KnownLink] = LRUCache(_MAX_LINKS)

    def get(self, namespace: str, url: str) -> KnownLink | None:
        return self._links.get(_key(namespace, url))

    def forget(self, namespace: str, url: str) -> None:
        self._links.pop(_key(namespace, url), None)

    def put(self, namespace: str, url: str, sha256: str, headers: Headers) -> None:
        """Record a response, in place of the last. If HTTP forbids that, the URL is forgotten."""
        if not is_reusable(headers):
            self.forget(namespace, url)
            return
        fresh_until = time.monotonic() + _fresh_seconds(headers)
        self._links[_key(namespace, url)] = KnownLink(sha256, _kept(headers), fresh_until)


def is_reusable(headers: Headers) -> bool:
    """Whether a response may be recorded, and could then save a download.

    A namespace may have many users, so this is a shared cache, which `private` shuts out.
    Our requests' headers never vary, so of `Vary` only `*` matters.
    """
    if len(headers.get("cache-control", "")) > _MAX_HEADER_CHARACTERS:
        return False
    if _directives(headers).keys() & {"no-store", "private"}:
        return False
    if "*" in parse_http_list(headers.get("vary", "")):
        return False
    return bool(_kept(headers).keys() & _CONDITIONS.keys()) or _fresh_seconds(headers) > 0


def _key(namespace: str, url: str) -> tuple[str, bytes]:
    """A digest, because a URL may be long, and may hold a secret."""
    return namespace, hashlib.sha256(url.encode()).digest()


def _kept(headers: Headers) -> dict[str, str]:
    kept = {name: headers[name] for name in _KEPT_HEADERS if _is_plain(headers.get(name, ""))}
    # It counts whole seconds, so a file that was written just now may change, and keep its time.
    modified = _timestamp(kept.get("last-modified"))
    if modified is None or _date(headers) - modified < 1:
        kept.pop("last-modified", None)
    return kept


def _is_plain(value: str) -> bool:
    return 0 < len(value) <= _MAX_HEADER_CHARACTERS and value.isascii() and value.isprintable()


def _fresh_seconds(headers: Headers) -> float:
    """How much longer it may be used without asking. Only its server says so: we do not guess."""
    directives = _directives(headers)
    if "no-cache" in directives:
        return 0
    date = _date(headers)
    max_age = directives.get("s-maxage", directives.get("max-age"))
    if max_age is None:
        lifetime = (_timestamp(headers.get("expires")) or date) - date
    else:
        lifetime = _seconds(max_age)
    age = max(_seconds(headers.get("age", "")), time.time() - date)
    return min(lifetime - age, _MAX_FRESH_SECONDS)


def _directives(headers: Headers) -> dict[str, str]:
    """Cache-Control's arguments by name. Of a directive that is given twice, the first counts."""
    directives: dict[str, str] = {}
    for item in parse_http_list(headers.get("cache-control", "")):
        name, _, argument = item.partition("=")
        directives.setdefault(name.strip().lower(), argument.strip(' "'))
    return directives


def _seconds(text: str) -> float:
    """A count of seconds, or 0 for anything else. HTTP caps one at 2^31."""
    return min(float(text), 2**31) if text.isascii() and text.isdecimal() else 0


def _date(headers: Headers) -> float:
    """When the response was made, by its server's clock."""
    return _timestamp(headers.get("date")) or time.time()


def _timestamp(text: str | None) -> float | None:
    try:
        moment = parsedate_to_datetime(text or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
