"""Fetches http(s) images and videos, from the hosts that --allowed-image-hosts allows."""

import asyncio
import hashlib
import io
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

import httpx

import mmstitch
from mmstitch.media.intake import check_limit
from mmstitch.runtime.priority import Priority, PrioritySemaphore
from mmstitch.settings import DownloadSettings
from mmstitch_gateway.frontends.http.allowed_hosts import DEFAULT_PORTS, AllowList, host_of
from mmstitch_gateway.frontends.http.content_encoding import ContentEncodingError, unpacked
from mmstitch_gateway.frontends.http.link_cache import KnownLink, LinkCache, is_reusable
from mmstitch_gateway.frontends.http.media_kinds import MediaKind
from mmstitch_gateway.frontends.http.public_addresses import PublicResolver
from mmstitch_gateway.metrics import IMAGE_LINKS

CountBytes = Callable[[int], None]  # is called with each chunk's length, and may raise

_MAX_REDIRECTS = 5
_DOWNLOADS = 256  # at a time
_SPARE_DOWNLOADS = 32  # for namespaces that have none, while others have taken all
# Media are compressed already. A store may send gzip all the same, if the object was saved so.
_HEADERS = {
    "Accept": "image/*, */*",
    "Accept-Encoding": "identity",
    "User-Agent": f"mmstitch/{mmstitch.__version__}",
}


@dataclass(frozen=True)
class _Fetch:
    """One fetch of a URL, over all of its redirects."""

    kind: MediaKind
    namespace: str
    count: CountBytes
    may_reuse: bool


class Downloader:
    """An HTTP client for media, which checks the allow list again at every redirect."""

    def __init__(self, settings: DownloadSettings) -> None:
        self._allowed = AllowList(settings.allowed_image_hosts)
        self._links = LinkCache()
        self._resolver = PublicResolver()
        self._slots = PrioritySemaphore(_DOWNLOADS, spare=_SPARE_DOWNLOADS)
        connections = self._slots.max_holders
        # A bare transport follows no redirect, keeps no cookie between callers, and sends none of
        # the machine's credentials.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=connections))
        # These go to an address, and one that TLS checked for one name must not serve another.
        one_use = httpx.Limits(max_connections=connections, max_keepalive_connections=0)
        self._public_transport = httpx.AsyncHTTPTransport(limits=one_use)

    async def close(self) -> None:
        await self._transport.aclose()
        await self._public_transport.aclose()

    async def fetch(
        self, url: str, kind: MediaKind, namespace: str, count: CountBytes
    ) -> bytes | KnownLink:
        """The file at `url`, or only its hash if `namespace` has downloaded that file before.

        Errors name at most the host, because a URL may hold a secret.
        """
        return await self._run(url, _Fetch(kind, namespace, count, may_reuse=True))

    async def download(self, url: str, kind: MediaKind, namespace: str, count: CountBytes) -> bytes:
        """`fetch`, for a caller that needs the file itself."""
        file = await self._run(url, _Fetch(kind, namespace, count, may_reuse=False))
        assert isinstance(file, bytes)
        return file

    async def _run(self, url: str, fetch: _Fetch) -> bytes | KnownLink:
        limit = fetch.kind.download_seconds
        try:
            async with asyncio.timeout(limit):
                return await self._follow(httpx.URL(url), fetch)
        except TimeoutError:
            cause = f"it took over {limit:g} seconds ({fetch.kind.timeout_flag})"
        except (httpx.InvalidURL, UnicodeError):
            cause = "its URL, or one that it redirects to, is not valid"
        except ContentEncodingError as error:
            cause = str(error)
        except (httpx.ConnectError, socket.gaierror):
            cause = "its server cannot be reached, or its certificate is not trusted"
        except httpx.HTTPError:
            cause = "its server broke off"
        raise fetch.kind.invalid(f"cannot download it: {cause}")

    async def _follow(self, url: httpx.URL, fetch: _Fetch) -> bytes | KnownLink:
        """Redirects are never cached, so a known file is reached only by way of allowed hosts."""
        for hop in range(_MAX_REDIRECTS + 1):
            if not 0 < (url.port or 1) < 65536:
                raise httpx.InvalidURL("port")
            known = self._links.get(fetch.namespace, str(url)) if fetch.may_reuse else None
            if known and known.is_fresh:
                IMAGE_LINKS.labels("fresh").inc()
                return known
            async with self._slots.take(Priority(namespace=fetch.namespace)):
                outcome = await self._ask(url, fetch, known)
            if outcome is None:
                origin = f"{url.scheme}://{url.netloc.decode()[:100]}"
                raise fetch.kind.invalid(
                    f"it {'redirects to' if hop else 'is at'} {origin}, which is not allowed "
                    "(--allowed-image-hosts); send it as a data URL"
                )
            if not isinstance(outcome, httpx.URL):
                return outcome
            url = outcome
        raise fetch.kind.invalid(f"cannot download it: it redirects over {_MAX_REDIRECTS} times")

    async def _ask(
        self, url: httpx.URL, fetch: _Fetch, known: KnownLink | None
    ) -> bytes | KnownLink | httpx.URL | None:
        """One request. Gives the file, its hash, or the URL to ask next. None if not allowed."""
        headers = _HEADERS | (known.conditions if known else {})
        response = await self._get(url, headers, fetch.namespace)
        if response is None:
            return None
        async with aclosing(response):
            if known and response.status_code == httpx.codes.NOT_MODIFIED:
                if known.is_confirmed_by(response.headers):
                    return await self._renew(url, response, fetch, known)
                self._links.forget(fetch.namespace, str(url))
                return url
            self._links.forget(fetch.namespace, str(url))
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            return await self._read_and_record(url, response, fetch)

    async def _get(
        self, url: httpx.URL, headers: dict[str, str], namespace: str
    ) -> httpx.Response | None:
        """The response, with its body unread. None if the URL is not allowed."""
        if self._allowed.allows(url):
            request = httpx.Request("GET", url, headers=headers)
            return await self._transport.handle_async_request(request)
        if not (self._allowed.allows_any_public and url.scheme in DEFAULT_PORTS and url.raw_host):
            return None
        addresses = await self._resolver.resolve(url.raw_host.decode(), namespace)
        if not addresses:
            return None
        for address in addresses[:-1]:
            with suppress(httpx.ConnectError):
                return await self._get_from(address, url, headers)
        return await self._get_from(addresses[-1], url, headers)

    async def _get_from(
        self, address: str, url: httpx.URL, headers: dict[str, str]
    ) -> httpx.Response:
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers=headers | {"Host": url.netloc.decode()},
            extensions={"sni_hostname": host_of(url)},
        )
        return await self._public_transport.handle_async_request(request)

    async def _renew(
        self, url: httpx.URL, response: httpx.Response, fetch: _Fetch, known: KnownLink
    ) -> KnownLink:
        """Take a 304. Its headers replace those that were recorded."""
        async for _ in response.aiter_raw():  # it has no body, but only this frees the connection
            pass
        self._links.put(
            fetch.namespace, str(url), known.sha256, {**known.headers, **response.headers}
        )
        IMAGE_LINKS.labels("revalidated").inc()
        return known

    async def _read_and_record(
        self, url: httpx.URL, response: httpx.Response, fetch: _Fetch
    ) -> bytes:
        if response.status_code != httpx.codes.OK:
            raise fetch.kind.invalid(
                f"cannot download it: its server answered {response.status_code}"
            )
        is_recorded = is_reusable(response.headers)
        file = io.BytesIO()  # grows in place, where joining the chunks would take twice the memory
        digest = hashlib.sha256()
        async for chunk in _body(response, fetch.kind):
            fetch.count(len(chunk))
            file.write(chunk)
            if is_recorded:
                digest.update(chunk)  # while the next chunk is on its way
        if is_recorded:
            self._links.put(fetch.namespace, str(url), digest.hexdigest(), response.headers)
        IMAGE_LINKS.labels("downloaded").inc()
        return file.getvalue()


def _body(response: httpx.Response, kind: MediaKind) -> AsyncIterator[bytes]:
    """A file's chunks. It is capped both packed and unpacked: gzip may also unpack to nothing."""
    announced = int(response.headers.get("content-length", 0))
    check_limit(announced, "bytes", kind.max_bytes, kind.bytes_flag)
    packed = _capped(response.aiter_raw(), kind)
    return _capped(unpacked(packed, response.headers.get("content-encoding", "")), kind)


async def _capped(chunks: AsyncIterator[bytes], kind: MediaKind) -> AsyncIterator[bytes]:
    length = 0
    async for chunk in chunks:
        length += len(chunk)
        check_limit(length, "bytes", kind.max_bytes, kind.bytes_flag)
        yield chunk
