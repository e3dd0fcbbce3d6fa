"""Reads one file: from disk, from an object store, or over HTTP."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import IO, Any

import httpx

import mmstitch
from mmstitch.errors import InvalidImageError, InvalidRequestError, LimitExceededError
from mmstitch.media.image.header import claimed_format
from mmstitch.media.kinds import HEAD_BYTES, is_video
from mmstitch.settings import WarmSettings
from mmstitch_cli.media_urls import decode_data_url
from mmstitch_cli.warm.items import Content, NotAnImageError
from mmstitch_cli.warm.names import is_image_name, is_video_name

_APPLE_DOUBLE = "._"  # macOS keeps a file's attributes beside it, under its name and ending
_HTTP_TIMEOUT_SECONDS = 30
_DATA_SETS = {
    b"PAR1": ("a Parquet file", "x.parquet"),
    b"PK\x03\x04": ("a zip file", "x.zip"),
}


def stamp_of(info: Mapping[str, Any]) -> str | None:
    """A file's stamp (see `Content`), from fsspec's `info`. None if it has no ETag or mtime."""
    mark = info.get("ETag") or info.get("etag") or info.get("mtime")
    return f"{info['size']} {mark}" if mark else None


class Fetcher:
    """Reads files up to their size limits. A file whose stamp is `known` is not read again."""

    def __init__(self, settings: WarmSettings, takes_video: bool) -> None:
        """`takes_video` says whether the gateway does."""
        self._settings = settings
        self._takes_video = takes_video

    def read(self, name: str, size: int, read: Callable[[int], bytes], optional: bool) -> bytes:
        """Check a file and read it whole. `read(n)` gives its first n bytes.

        An `optional` file is one that was found in a folder or archive, and not asked for by name.
        It is skipped unless its name or its first bytes say that the gateway takes it.
        """
        head = cache(lambda: read(HEAD_BYTES) if size else b"")
        if optional and not (self._has_media_name(name) or self._has_media_signature(head())):
            kinds = "an image or a video" if self._takes_video else "an image"
            raise NotAnImageError(_unread_data_set(head()) or f"it is not {kinds}")
        self._check_size(size, head)
        return _require_media(read(size) if size else b"")

    def from_bytes(self, data: bytes, known: str | None) -> Content:
        """A file that a data set holds. It has no stamp, so a rerun asks the cache by its hash."""
        return Content(None, self.read("", len(data), lambda length: data[:length], False))

    def from_data_url(self, url: str, known: str | None) -> Content:
        return self.from_bytes(decode_data_url(url), known)

    def from_filesystem(
        self, fs: Any, path: str, info: Mapping[str, Any] | None, optional: bool, known: str | None
    ) -> Content:
        info = info or fs.info(path)  # of a link's target
        stamp = stamp_of(info)
        if known and stamp == known:
            return Content(stamp, None)

        def read_prefix(length: int) -> Any:
            return fs.cat_file(path, start=0, end=length)

        return Content(stamp, self.read(path, info["size"], read_prefix, optional))

    def from_http(self, url: str, known: str | None) -> Content:
        # A stamp is the header that asks whether the file has changed. HEAD would not do:
        # signed URLs are signed for GET.
        condition = dict([known.split(": ", 1)]) if known and ": " in known else {}
        with self.http_get(url, condition) as response:
            if response.status_code == httpx.codes.NOT_MODIFIED:
                return Content(known, None)
            data = self._collect(response.iter_bytes())
        return Content(_stamp(response), _require_media(data))

    def http_stamp(self, url: str) -> str | None:
        """A URL's stamp, without a download: by HEAD, or else from a GET that is not read."""
        with suppress(httpx.HTTPError, httpx.InvalidURL):
            response = self._http.head(url)
            if response.is_success:
                return _stamp(response)
        with self.http_get(url, {}) as response:
            return _stamp(response)

    @contextmanager
    def http_get(self, url: str, headers: Mapping[str, str]) -> Iterator[httpx.Response]:
        try:
            with self._http.stream("GET", url, headers=headers) as response:
                if response.is_error:
                    raise InvalidRequestError(f"the server answered {response.status_code}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InvalidRequestError(
                f"cannot download it: {error or type(error).__name__}"
            ) from None

    @cached_property
    def _http(self) -> httpx.Client:
        transport_limits = httpx.Limits(max_connections=None)  # --concurrency bounds them
        return httpx.Client(
            headers={"User-Agent": f"mmstitch/{mmstitch.__version__}"},
            follow_redirects=True,
            timeout=_HTTP_TIMEOUT_SECONDS,
            limits=transport_limits,
        )

    def _collect(self, chunks: Iterable[bytes]) -> bytes:
        data = bytearray()

        def head() -> bytes:
            return bytes(data[:HEAD_BYTES])

        for chunk in chunks:
            data += chunk
            self._check_size(len(data), head)
        return bytes(data)

    def _check_size(self, size: int, head: Callable[[], bytes]) -> None:
        """`head` may cost a request to S3, so it is read only for a file over either limit."""
        limit, flag = self._settings.max_image_bytes, "--max-image-bytes"
        if size > min(limit, self._settings.max_video_bytes) and is_video(head()):
            limit, flag = self._settings.max_video_bytes, "--max-video-bytes"
        if size > limit:
            cause = _unread_data_set(head()) or f"it is over the limit of {limit} bytes ({flag})"
            raise LimitExceededError(cause)

    def _has_media_name(self, name: str) -> bool:
        if PurePosixPath(name).name.startswith(_APPLE_DOUBLE):
            return False
        return is_image_name(name) or (self._takes_video and is_video_name(name))

    def _has_media_signature(self, head: bytes) -> bool:
        return bool(head and claimed_format(head)) or (self._takes_video and is_video(head))


def _require_media(data: bytes) -> bytes:
    """Refuse what need not be uploaded to show that it is no image."""
    if not data:
        raise InvalidImageError("the file is empty")
    if cause := _unread_data_set(data):
        raise InvalidImageError(cause)
    return data


def _unread_data_set(head: bytes) -> str | None:
    """If a file that was taken for an image starts as a data set does: how to have it read."""
    for signature, (kind, ending) in _DATA_SETS.items():
        if head.startswith(signature):
            return f"it is {kind}, which is read only by a name such as {ending}, outside archives"
    return None


def _stamp(response: httpx.Response) -> str | None:
    for header, condition in (("ETag", "If-None-Match"), ("Last-Modified", "If-Modified-Since")):
        if header in response.headers:
            return f"{condition}: {response.headers[header]}"
    return None


@contextmanager
def seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Zip and Parquet have their index at the end, so a download goes to a temporary file."""
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        yield copy


def as_file(response: httpx.Response) -> IO[bytes]:
    return io.BufferedReader(_StreamedBody(response.iter_bytes()))


class _StreamedBody(io.RawIOBase):
    """An HTTP response's chunks, as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or next(self._chunks, b"")
        count = min(len(buffer), len(data))
        buffer[:count] = data[:count]
        self._rest = data[count:]
        return count
