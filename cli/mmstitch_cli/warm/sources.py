"""Turns the command's sources into a stream of items."""

import glob
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

import fsspec
import xxhash

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.media_urls import is_data_url
from mmstitch_cli.warm.archives import read_archive
from mmstitch_cli.warm.fetching import Fetcher, as_file, seekable, stamp_of
from mmstitch_cli.warm.items import Item, NotAnImageError, failing
from mmstitch_cli.warm.lists import is_list_name, read_list
from mmstitch_cli.warm.names import Columns, ListEntry, is_archive_name, is_parquet_name, is_url
from mmstitch_cli.warm.parquet import read_parquet
from mmstitch_cli.warm.stores import list_files, matches_all_below, open_store

_T = TypeVar("_T")
_Open = Callable[[], AbstractContextManager[IO[bytes]]]

_LOCAL = fsspec.filesystem("file")
_MAX_PATH_LENGTH = 4096


@dataclass(frozen=True)
class Shard:
    """One of `count` shares of the files. They go by name hash, so listing order is no matter."""

    index: int = 0
    count: int = 1

    def has(self, name: str) -> bool:
        name_hash = xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))
        return name_hash % self.count == self.index


@dataclass(frozen=True)
class Sources:
    """Walks files, folders, globs, URLs, archives, lists and Parquet, for this shard's items."""

    fetcher: Fetcher
    shard: Shard
    columns: Columns
    encoding: str
    # Given an archive's name and stamp: items that stand for its members, if it need not be read.
    replay: Callable[[str, str | None], Iterable[Item] | None]
    on_opening: Callable[[str], None]  # hears the name of each source that is about to be read
    is_in_parquet: bool = False

    def items(self, sources: Iterable[str]) -> Iterator[Item]:
        for source in sources:
            is_list = source == "-" or is_list_name(_path_of(source))
            found = self._lists(source) if is_list else self._source(source)
            yield from self._isolated(source, found)

    def _if_in_shard(self, item: Item) -> list[Item]:
        return [item] if self.shard.has(item.name) else []

    def _isolated(self, name: str, items: Iterator[Item]) -> Iterator[Item]:
        """Pass `items` on. If their source cannot be read, it fails alone, in every shard."""
        self.on_opening(name)
        try:
            yield from items
        except Exception as error:  # each filesystem has errors of its own
            yield failing(name, error)

    def _source(self, name: str) -> Iterator[Item]:
        if _is_http(name):
            if is_archive_name(_path_of(name)):
                yield from self._http_archive(name)
            elif is_parquet_name(_path_of(name)):
                yield from self._parquet(name, partial(self._download, name), None, optional=False)
            else:
                yield from self._if_in_shard(Item(name, partial(self.fetcher.from_http, name)))
        elif is_url(name):
            yield from self._remote(name)
        elif Path(name).is_dir():
            yield from self._folder(name)
        elif not _is_pattern(name):
            yield from self._file(_LOCAL, name, name, None, optional=False)
        else:
            for match in _matches(name):
                if not Path(match).is_dir():
                    yield from self._file(_LOCAL, match, match, None, optional=True)
                elif not matches_all_below(name):
                    yield from self._isolated(match, self._folder(match))

    def _folder(self, name: str, parents: tuple[Path, ...] = ()) -> Iterator[Item]:
        real = Path(name).resolve()
        if real in parents:  # a link that leads back up
            return
        with os.scandir(name) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from self._isolated(
                        entry.path, self._folder(entry.path, (*parents, real))
                    )
                elif entry.is_file() or entry.is_symlink():
                    yield from self._file(_LOCAL, entry.path, entry.path, None, optional=True)

    def _remote(self, name: str) -> Iterator[Item]:
        fs, path = open_store(name)
        if not name.endswith("/") and fs.isfile(path):
            yield from self._file(fs, path, name, None, optional=False)
            return
        for info in _require_any(list_files(fs, path)):
            found = info["name"]
            yield from self._file(fs, found, fs.unstrip_protocol(found), info, optional=True)

    def _file(
        self, fs: Any, path: str, name: str, info: Mapping[str, Any] | None, optional: bool
    ) -> Iterator[Item]:
        is_attributes = Path(path).name.startswith("._")  # macOS's, under the file's own ending
        if is_archive_name(path) and not is_attributes:
            yield from self._isolated(name, self._archive(fs, path, name))
        elif is_parquet_name(path) and not is_attributes:
            folder = Path(path).parent if fs is _LOCAL else None
            items = self._parquet(name, partial(fs.open, path, "rb"), folder, optional)
            yield from self._isolated(name, items)
        else:
            fetch = partial(self.fetcher.from_filesystem, fs, path, info, optional)
            yield from self._if_in_shard(Item(name, fetch))

    def _archive(self, fs: Any, path: str, name: str) -> Iterator[Item]:
        yield from self._members(name, stamp_of(fs.info(path)), partial(fs.open, path, "rb"))

    def _http_archive(self, url: str) -> Iterator[Item]:
        yield from self._members(url, self.fetcher.http_stamp(url), partial(self._download, url))

    @contextmanager
    def _download(self, url: str) -> Iterator[IO[bytes]]:
        with self.fetcher.http_get(url, {}) as response:
            yield as_file(response)

    def _members(
        self,
        name: str,
        stamp: str | None,
        open_file: _Open,
    ) -> Iterator[Item]:
        # Another shard's report has other members.
        stamp = stamp and f"{stamp} {self.shard.index}/{self.shard.count}"
        replayed = self.replay(name, stamp)
        if replayed is not None:
            yield from replayed
            return
        with open_file() as file:
            yield from read_archive(file, name, stamp, self.fetcher, self.shard.has)

    def _lists(self, name: str) -> Iterator[Item]:
        if name == "-":
            yield from self._list(sys.stdin.buffer, "stdin", None)
        elif _is_http(name):
            with self._download(name) as file:
                yield from self._list(file, _path_of(name), None)
        elif is_url(name):
            fs, path = open_store(name)
            with fs.open(path, "rb") as file:
                yield from self._list(file, name, None)
        else:
            matches = _matches(name) if _is_pattern(name) else [name]
            for match in matches:
                with Path(match).open("rb") as file:
                    yield from self._isolated(match, self._list(file, match, Path(match).parent))

    def _list(self, file: IO[bytes], name: str, folder: Path | None) -> Iterator[Item]:
        return self._entries(read_list(file, name, self.columns, self.encoding), name, folder)

    def _parquet(
        self, name: str, open_file: _Open, folder: Path | None, optional: bool
    ) -> Iterator[Item]:
        if self.is_in_parquet:  # it could name itself, or its own folder
            raise NotAnImageError("a Parquet file cannot list another")
        if self.replay(name, None) is not None:  # as for an archive, a count does not read it
            return
        with open_file() as file, seekable(file) as whole:
            entries = read_parquet(whole, self.columns, optional)
            yield from replace(self, is_in_parquet=True)._entries(entries, name, folder)

    def _entries(
        self, entries: Iterable[ListEntry], name: str, folder: Path | None
    ) -> Iterator[Item]:
        for entry in _require_any(entries, "it lists nothing"):
            if entry.may_be_heading and not _existing(entry.text, folder):
                continue
            for item in self._entry(entry, name, folder):
                yield item if entry.id is None else replace(item, id=entry.id)

    def _entry(self, entry: ListEntry, name: str, folder: Path | None) -> Iterable[Item]:
        place = f"{name}:{entry.line}"
        if entry.place_in_line:
            place += f".{entry.place_in_line}"
        if entry.problem:
            return self._if_in_shard(failing(place, InvalidRequestError(entry.problem)))
        if entry.data is not None:
            return self._if_in_shard(Item(place, partial(self.fetcher.from_bytes, entry.data)))
        if is_data_url(entry.text):
            return self._if_in_shard(Item(place, partial(self.fetcher.from_data_url, entry.text)))
        if len(entry.text) > _MAX_PATH_LENGTH and not is_url(entry.text):
            problem = "it is too long for a path; base64 is read only within a data URL"
            return self._if_in_shard(failing(place, InvalidRequestError(problem)))
        if not entry.text:
            return self._if_in_shard(failing(place, NotAnImageError("it names no image")))
        return self._isolated(entry.text, self._listed(entry.text, folder))

    def _listed(self, text: str, folder: Path | None) -> Iterator[Item]:
        """The items of one list entry. A path starts from the working folder or the list's."""
        if text.lower().startswith("file://"):
            text = url2pathname(urlsplit(text).path)
        if not is_url(text):
            found = _existing(text, folder)
            if len(found) > 1:
                raise InvalidRequestError(
                    f"it could be {' or '.join(map(str, sorted(found)))}; list it by its full path"
                )
            text = str(next(iter(found.values()), text))
        yield from self._source(text)


def _existing(text: str, folder: Path | None) -> dict[Path, Path]:
    """The files that a listed path could mean, by their real paths."""
    spellings = dict.fromkeys([text, text.replace("\\", "/")])  # the second from Windows
    # os.path, because pathlib raises on a cell that is too long or starts with a stray tilde.
    starts = (folder or Path(), Path())
    paths = [start / os.path.expanduser(s) for s in spellings for start in starts]  # noqa: PTH111
    return {path.resolve(): path for path in reversed(paths) if os.path.exists(path)}  # noqa: PTH110


def _is_pattern(name: str) -> bool:
    return not Path(name).exists() and glob.has_magic(name)


def _matches(pattern: str) -> Iterator[str]:
    return _require_any(glob.iglob(pattern, recursive=True))  # noqa: PTH207


def _is_http(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def _path_of(name: str) -> str:
    return name.partition("?")[0] if _is_http(name) else name


def _require_any(matches: Iterable[_T], problem: str = "nothing matches it") -> Iterator[_T]:
    is_empty = True
    for match in matches:
        is_empty = False
        yield match
    if is_empty:
        raise InvalidRequestError(problem)
