"""Streams the members of a tar shard."""

import bz2
import gzip
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

from mmstitch.errors import InvalidRequestError, MmstitchError
from mmstitch_cli.warm.fetching import Fetcher
from mmstitch_cli.warm.items import Content, Item, failing

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "tgz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}


def read_archive(
    file: IO[bytes], name: str, stamp: str | None, fetcher: Fetcher, wanted: Callable[[str], bool]
) -> Iterator[Item]:
    """An archive's items, already read: one pass, since a stream cannot seek."""
    held = None  # each member waits for the next, so that the last can carry the count
    count = 0
    try:
        for item in _members(file, name, stamp, fetcher, wanted):
            if held:
                yield held
            held = replace(item, archive=name)
            count += 1
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        if held:
            yield held
        raise InvalidRequestError(f"the archive is damaged or cut short: {error}") from None
    if held:
        yield replace(held, archive_members=count)


def _members(
    file: IO[bytes], name: str, stamp: str | None, fetcher: Fetcher, wanted: Callable[[str], bool]
) -> Iterator[Item]:
    # tarfile's own decompression stops after the first stream, and parallel compressors write many.
    path = name.partition("?")[0]
    suffix = path.rpartition(".")[2].lower()
    if decompress := _DECOMPRESSORS.get(suffix):
        file = decompress(file)
    with tarfile.open(fileobj=file, mode="r|*", tarinfo=_StrictInfo) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            source = f"{name}::{member.name}"
            if not (member.isfile() and wanted(source)):
                continue
            body = archive.extractfile(member)
            assert body  # a regular file has one
            try:
                data = fetcher.read(member.name, member.size, _Prefixes(body), optional=True)
            except MmstitchError as error:
                yield replace(failing(source, error), stamp=stamp)
            else:
                yield Item(source, partial(_given, Content(stamp, data)), stamp=stamp)


def _given(content: Content, known: str | None) -> Content:
    return content


class _Prefixes:
    """Gives ever longer beginnings of a stream that cannot go back."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._data = b""

    def __call__(self, length: int) -> bytes:
        self._data += self._stream.read(max(0, length - len(self._data)))
        return self._data


class _StrictInfo(tarfile.TarInfo):
    """A member's header that raises if it is damaged. tarfile's own would end the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_StrictInfo":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None
