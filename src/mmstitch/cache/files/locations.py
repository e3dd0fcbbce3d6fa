"""A folder or an S3 prefix, behind one interface. Every method blocks, and is thread-safe."""

import io
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from mmstitch.cache.files.paths import partial_path
from mmstitch.errors import SetupError

_PREAMBLE_BYTES = 2**16  # one request for this much gets nearly any header
_S3_TRIES = 2

MAX_THREADS = 32  # that use a location at once, with those that a hung file system never gives back


class Listed(NamedTuple):
    """One file of a listing."""

    path: str
    size: int
    written_at: float  # in seconds since the epoch


class Location(ABC):
    """Where a store's files are. Paths are relative to it."""

    def __init__(self, url: str, fs: Any, root: str) -> None:
        self.url = url
        self._fs = fs
        self._root = root.rstrip("/")

    @abstractmethod
    def open(self, path: str, *, whole: bool) -> AbstractContextManager[tuple[Any, int]]:
        """A file for reading, and its length. Raises FileNotFoundError.

        `whole` says that all of it will be read.
        """

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._full(path))

    def size(self, path: str) -> int | None:
        """None if there is no such file."""
        try:
            return int(self._fs.size(self._full(path)))
        except FileNotFoundError:
            return None

    def free_bytes(self) -> int | None:
        """None where there is no limit that we can see."""
        return None

    def is_unreachable(self, error: Exception) -> bool:
        """Whether an error says that no connection was made, which is slow to find out."""
        return False

    @abstractmethod
    def prepare(self) -> None:
        """Make it ready for an encoder's first call."""

    @abstractmethod
    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        """Readers see the old file or all of the new one, even if this process is killed."""

    @abstractmethod
    def walk(self) -> Iterator[Listed]:
        """Every file that may be the store's. The listing is streamed: it may have millions."""

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"


class Folder(Location):
    """A folder on a local or a network file system."""

    def prepare(self) -> None:
        """Create it, but only at start-up. Later, a missing folder may be a lost mount."""
        self._fs.makedirs(self._root, exist_ok=True)

    @contextmanager
    def open(self, path: str, *, whole: bool) -> Iterator[tuple[Any, int]]:
        with Path(self._full(path)).open("rb") as file:
            yield file, os.fstat(file.fileno()).st_size

    def size(self, path: str) -> int | None:
        """Raises FileNotFoundError if the whole folder is gone: the file may come back with it."""
        size = super().size(path)
        if size is None:
            Path(self._root).stat()
        return size

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        for folder in reversed(Path(path).parents[:-1]):
            Path(self._root, folder).mkdir(exist_ok=True)
        partial = partial_path(path)
        try:
            with self._fs.open(self._full(partial), "wb") as file:
                for part in parts:
                    file.write(part)
                file.flush()
                os.fsync(file.fileno())  # a network file system reports a full disk only now
            # fsspec's `mv` would fall back on a copy, or move the file into a folder of that name.
            Path(self._full(partial)).replace(self._full(path))
        except OSError:
            with suppress(OSError):
                self.remove(partial)
            raise

    def walk(self) -> Iterator[Listed]:
        for namespace in _subfolders(self._root):
            with suppress(PermissionError):  # as for a volume's lost+found
                for fingerprint in _subfolders(namespace.path):
                    yield from _files(fingerprint.path, f"{namespace.name}/{fingerprint.name}")

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free


class Bucket(Location):
    """A prefix in an S3 bucket. S3 itself shows an object only once it is whole."""

    def prepare(self) -> None:
        """Building S3's client can take seconds, which would count against a request's deadline."""
        self._fs.connect()

    def is_unreachable(self, error: Exception) -> bool:
        from aiohttp import ClientConnectorError  # slow to import, and only a bucket needs it

        # botocore's own class also stands for one connection that was reset.
        return isinstance(error.__context__, ClientConnectorError)

    @contextmanager
    def open(self, path: str, *, whole: bool) -> Iterator[tuple[Any, int]]:
        if whole:
            data = self._fs.cat_file(self._full(path))
            yield io.BytesIO(data), len(data)
        else:
            with self._fs.open(self._full(path), "rb", block_size=_PREAMBLE_BYTES) as file:
                yield file, file.size

    def write(self, path: str, parts: Sequence[bytes | memoryview]) -> None:
        self._fs.pipe_file(self._full(path), b"".join(parts))

    def walk(self) -> Iterator[Listed]:
        start = len(self._full(""))
        for name, described in list_objects(self._fs, self._full("")):
            yield Listed(name[start:], described["Size"], described["LastModified"].timestamp())


def open_location(url: str, timeout_seconds: float) -> Location:
    """It touches no file yet. Raises SetupError for a URL of another kind."""
    scheme, has_scheme, rest = url.partition("://")
    if not has_scheme or scheme == "file":
        return Folder(url, *fsspec.url_to_fs(url))
    if scheme != "s3" or not rest.partition("/")[0] or "@" in rest.partition("/")[0]:
        raise SetupError("--store-url is a folder, or s3://BUCKET/PREFIX")
    limits = {
        "connect_timeout": timeout_seconds,
        "read_timeout": timeout_seconds,
        "max_pool_connections": MAX_THREADS,  # or live reads would queue behind warming
        "retries": {"total_max_attempts": 1},  # s3fs has its own
    }
    try:
        fs, root = fsspec.url_to_fs(
            url, use_listings_cache=False, skip_instance_cache=True, config_kwargs=limits
        )
    except ImportError:
        raise SetupError(f"the store {url} needs an extra: install mmstitch[s3]") from None
    fs.retries = _S3_TRIES
    return Bucket(url, fs, root)


def list_objects(fs: Any, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object under BUCKET/PREFIX, a page at a time: its name, and S3's description of it.

    fsspec's own listings are whole, and a bucket may hold millions of keys.
    """
    bucket, _, start = prefix.partition("/")
    query = {"Bucket": bucket, "Prefix": start}
    while True:
        page = fs.call_s3("list_objects_v2", **query)
        for described in page.get("Contents", ()):
            if not described["Key"].endswith("/"):  # the marker of a folder
                yield f"{bucket}/{described['Key']}", described
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def _subfolders(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if entry.is_dir()]


def _files(folder: str, name: str) -> Iterator[Listed]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # it has just been renamed or removed
                found = entry.stat()
                yield Listed(f"{name}/{entry.name}", found.st_size, found.st_mtime)
