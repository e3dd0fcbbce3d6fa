"""Streams the members of a tar shard or a zip file."""

import bz2
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Any

from mmstitch.errors import InvalidRequestError, MmstitchError
from mmstitch_cli.warm.fetching import Fetcher, seekable
from mmstitch_cli.warm.items import Item, failing, holding

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "tgz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
_ENCRYPTED, _NAME_IS_UTF_8 = 0x1, 0x800  # a zip member's flags
_UNIX = 3  # the system that wrote a zip member


def read_archive(
    file: IO[bytes], name: str, stamp: str | None, fetcher: Fetcher, wanted: Callable[[str], bool]
) -> Iterator[Item]:
    """An archive's items, already read: one pass, since a stream cannot seek."""
    held = None  # each member waits for the next, so that the last can carry the count
    count = 0
    members = _zip_members if name.partition("?")[0].lower().endswith(".zip") else _tar_members
    try:
        for item in members(file, name, stamp, fetcher, wanted):
            if held:
                yield held
            held = replace(item, archive=name)
            count += 1
    except _DAMAGE as error:
        if held:
            yield held
        raise InvalidRequestError(f"the archive is damaged or cut short: {error}") from None
    if held:
        yield replace(held, archive_members=count)


def _tar_members(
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
                yield holding(source, data, stamp)


def _zip_members(
    file: IO[bytes], name: str, stamp: str | None, fetcher: Fetcher, wanted: Callable[[str], bool]
) -> Iterator[Item]:
    """Each member is compressed by itself, so a damaged or encrypted one fails alone."""
    with seekable(file) as whole, zipfile.ZipFile(whole) as archive:
        for member in archive.infolist():
            source = f"{name}::{_zip_name(member)}"
            if member.is_dir() or not wanted(source):
                continue
            try:
                if member.flag_bits & _ENCRYPTED:
                    raise InvalidRequestError("it is encrypted")
                with archive.open(member) as body:
                    read = _Prefixes(body)
                    data = fetcher.read(member.filename, member.file_size, read, optional=True)
            except (MmstitchError, NotImplementedError, *_DAMAGE) as error:
                yield replace(failing(source, error), stamp=stamp)
            else:
                yield holding(source, data, stamp)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write their names' own bytes, and do not always flag them as UTF-8."""
    if member.create_system == _UNIX and not member.flag_bits & _NAME_IS_UTF_8:
        return os.fsdecode(member.orig_filename.encode("cp437"))  # which zipfile took them for
    return member.filename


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
