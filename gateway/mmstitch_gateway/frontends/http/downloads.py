"""Fetches http(s) images, from the hosts that --allowed-image-hosts allows."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

import httpx

import mmstitch
from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.media.intake import check_limit
from mmstitch.settings import DownloadSettings, Limits
from mmstitch_gateway.frontends.http.content_encoding import ContentEncodingError, unpacked
from mmstitch_gateway.frontends.http.public_addresses import resolve_public

_MAX_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}
_ANY_PUBLIC_HOST = "*"
# Images are compressed already. A store may send gzip all the same, if the object was saved so.
_HEADERS = {
    "Accept": "image/*, */*",
    "Accept-Encoding": "identity",
    "User-Agent": f"mmstitch/{mmstitch.__version__}",
}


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
        if url.scheme not in _DEFAULT_PORTS:
            return False
        host = _host(url)
        port = url.port or _DEFAULT_PORTS[url.scheme]
        return any(entry.matches(host, port) for entry in self._entries)


def _host(url: httpx.URL) -> str:
    return url.raw_host.decode("ascii").lower().removesuffix(".")


def _parse_entry(entry: str) -> _AllowedHost:
    bare = entry.removeprefix("*.")
    with suppress(httpx.InvalidURL):
        url = httpx.URL(f"any://{bare}")
        if url.raw_host and not set(bare) & set("/*@?# "):
            return _AllowedHost(name=_host(url), is_domain=bare != entry, port=url.port)
    raise SetupError(f"--allowed-image-hosts takes HOST, HOST:PORT, *.DOMAIN or *, not {entry!r}")


class Downloader:
    """An HTTP client for images, which checks the allow list again at every redirect."""

    def __init__(self, settings: DownloadSettings, limits: Limits) -> None:
        self._settings = settings
        self._limits = limits
        self._allowed = AllowList(settings.allowed_image_hosts)
        # A bare transport follows no redirect, keeps no cookie between callers, and sends none of
        # the machine's credentials.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=256))
        # These go to an address, and one that TLS checked for one name must not serve another.
        one_use = httpx.Limits(max_connections=256, max_keepalive_connections=0)
        self._public_transport = httpx.AsyncHTTPTransport(limits=one_use)

    async def close(self) -> None:
        await self._transport.aclose()
        await self._public_transport.aclose()

    async def download(self, url: str, count: Callable[[int], None]) -> bytes:
        """The file at `url`. `count` is called with each chunk's length, and may raise.

        Errors name at most the host, because a URL may hold a secret.
        """
        limit = self._settings.image_download_timeout_seconds
        try:
            async with asyncio.timeout(limit):
                return await self._follow(httpx.URL(url), count)
        except TimeoutError:
            cause = f"it took over {limit:g} seconds (--image-download-timeout-seconds)"
        except (httpx.InvalidURL, UnicodeError):
            cause = "its URL, or one that it redirects to, is not valid"
        except ContentEncodingError as error:
            cause = str(error)
        except (httpx.ConnectError, socket.gaierror):
            cause = "its server cannot be reached, or its certificate is not trusted"
        except httpx.HTTPError:
            cause = "its server broke off"
        raise InvalidImageError(f"cannot download it: {cause}")

    async def _follow(self, url: httpx.URL, count: Callable[[int], None]) -> bytes:
        for hop in range(_MAX_REDIRECTS + 1):
            if not 0 < (url.port or 1) < 65536:
                raise httpx.InvalidURL("port")
            response = await self._get(url)
            if response is None:
                origin = f"{url.scheme}://{url.netloc.decode()[:100]}"
                raise InvalidImageError(
                    f"it {'redirects to' if hop else 'is at'} {origin}, which is not allowed "
                    "(--allowed-image-hosts); send it as a data URL"
                )
            async with aclosing(response):
                if not response.has_redirect_location:
                    return await self._read(response, count)
                url = url.join(response.headers["location"])
        raise InvalidImageError(f"cannot download it: it redirects over {_MAX_REDIRECTS} times")

    async def _get(self, url: httpx.URL) -> httpx.Response | None:
        """The response, with its body unread. None if the URL is not allowed."""
        if self._allowed.allows(url):
            request = httpx.Request("GET", url, headers=_HEADERS)
            return await self._transport.handle_async_request(request)
        if not (self._allowed.allows_any_public and url.scheme in _DEFAULT_PORTS and url.raw_host):
            return None
        addresses = await resolve_public(url.raw_host.decode())
        if not addresses:
            return None
        for address in addresses[:-1]:
            with suppress(httpx.ConnectError):
                return await self._get_from(address, url)
        return await self._get_from(addresses[-1], url)

    async def _get_from(self, address: str, url: httpx.URL) -> httpx.Response:
        request = httpx.Request(
            "GET",
            url.copy_with(host=address),
            headers=_HEADERS | {"Host": url.netloc.decode()},
            extensions={"sni_hostname": _host(url)},
        )
        return await self._public_transport.handle_async_request(request)

    async def _read(self, response: httpx.Response, count: Callable[[int], None]) -> bytes:
        if response.status_code != httpx.codes.OK:
            raise InvalidImageError(
                f"cannot download it: its server answered {response.status_code}"
            )
        max_bytes = self._limits.max_image_bytes
        announced = int(response.headers.get("content-length", 0))
        check_limit(announced, "bytes", max_bytes, "--max-image-bytes")
        chunks = []
        length = 0
        encoding = response.headers.get("content-encoding", "")
        async for chunk in unpacked(response.aiter_raw(), encoding):
            length += len(chunk)
            check_limit(length, "bytes", max_bytes, "--max-image-bytes")
            count(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)
