"""Fetches http(s) images, from allow-listed hosts alone."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress

import httpx

import mmstitch
from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.media.intake import check_limit
from mmstitch.settings import DownloadSettings, Limits

_MOST_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A body is never unpacked: it could grow far past the cap, and images are compressed already.
_HEADERS = {
    "Accept": "image/*, */*",
    "Accept-Encoding": "identity",
    "User-Agent": f"mmstitch/{mmstitch.__version__}",
}


class AllowList:
    """Entries are HOST or *.DOMAIN, with :PORT to allow that port alone."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries = list(map(_parse_entry, entries))

    def allows(self, url: httpx.URL) -> bool:
        if url.scheme not in _DEFAULT_PORTS:
            return False
        host, port = _host(url), url.port or _DEFAULT_PORTS[url.scheme]
        return any(
            (host.endswith(f".{name}") if is_domain else host == name) and only_port in (None, port)
            for is_domain, name, only_port in self._entries
        )


def _host(url: httpx.URL) -> str:
    return url.raw_host.decode("ascii").lower().removesuffix(".")


def _parse_entry(entry: str) -> tuple[bool, str, int | None]:
    bare = entry.removeprefix("*.")
    with suppress(httpx.InvalidURL):
        url = httpx.URL(f"any://{bare}")
        if url.raw_host and not set(bare) & set("/*@?# "):
            return bare != entry, _host(url), url.port
    raise SetupError(f"--allowed-image-hosts takes HOST, HOST:PORT or *.DOMAIN, not {entry!r}")


class Downloader:
    def __init__(self, settings: DownloadSettings, limits: Limits) -> None:
        self._settings = settings
        self._limits = limits
        self._allowed = AllowList(settings.allowed_image_hosts)
        # A bare transport follows no redirect, keeps no cookie between callers, and sends none of
        # the machine's credentials.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=256))

    async def close(self) -> None:
        await self._transport.aclose()

    async def download(self, url: str, count: Callable[[int], None]) -> bytes:
        """`count` hears of each chunk's length. Errors name the host: a URL may hold a secret."""
        limit = self._settings.image_download_timeout_seconds
        try:
            async with asyncio.timeout(limit):
                return await self._follow(httpx.URL(url), count)
        except TimeoutError:
            cause = f"it took over {limit:g} seconds (--image-download-timeout-seconds)"
        except (httpx.InvalidURL, UnicodeError):
            cause = "its URL, or one that it redirects to, is not valid"
        except httpx.ConnectError:
            cause = "its server cannot be reached, or its certificate is not trusted"
        except httpx.HTTPError:
            cause = "its server broke off"
        raise InvalidImageError(f"cannot download it: {cause}")

    async def _follow(self, url: httpx.URL, count: Callable[[int], None]) -> bytes:
        for hop in range(_MOST_REDIRECTS + 1):
            if not self._allowed.allows(url):
                place = f"{url.scheme}://{url.netloc.decode()[:100]}"
                raise InvalidImageError(
                    f"it {'redirects to' if hop else 'is at'} {place}, which is not allowed "
                    "(--allowed-image-hosts); send it as a data URL"
                )
            if not 0 < (url.port or 1) < 65536:
                raise httpx.InvalidURL("port")
            request = httpx.Request("GET", url, headers=_HEADERS)
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                if not response.has_redirect_location:
                    return await self._read(response, count)
                url = url.join(response.headers["location"])
        raise InvalidImageError(f"cannot download it: it redirects over {_MOST_REDIRECTS} times")

    async def _read(self, response: httpx.Response, count: Callable[[int], None]) -> bytes:
        if response.status_code != httpx.codes.OK:
            raise InvalidImageError(
                f"cannot download it: its server answered {response.status_code}"
            )
        limit = (self._limits.max_image_bytes, "--max-image-bytes")
        check_limit(int(response.headers.get("content-length", 0)), "bytes", *limit)
        chunks, length = [], 0
        async for chunk in response.aiter_raw():
            length += len(chunk)
            check_limit(length, "bytes", *limit)
            count(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)
