"""Lists the files in an object store."""

import glob
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec

from mmstitch.cache.files.locations import list_objects
from mmstitch.errors import SetupError

Info = Mapping[str, Any]  # as fsspec describes a file


def open_store(url: str) -> tuple[Any, str]:
    """Its fsspec filesystem, and the path in that."""
    try:
        # A cached listing would keep every name in memory.
        fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        hint = "install mmstitch[s3]" if url.startswith("s3://") else str(error)
        raise SetupError(f"cannot read {url}: {hint}") from None
    return fs, path


def list_files(fs: Any, path: str) -> Iterator[Info]:
    """The files under a folder, those that match a pattern, or those whose names begin so."""
    if fs.isdir(path):
        yield from _with_prefix(fs, path.rstrip("/") + "/")
    elif not glob.has_magic(path):
        yield from _with_prefix(fs, path)
    else:
        for info in fs.glob(path, detail=True).values():
            if info["type"] == "file":
                yield info
            elif not matches_all_below(path):
                yield from _with_prefix(fs, info["name"].rstrip("/") + "/")


def matches_all_below(pattern: str) -> bool:
    """Whether a pattern that matches a folder also matches each file in it."""
    return pattern.endswith(("**", "**/*"))


def _with_prefix(fs: Any, prefix: str) -> Iterator[Info]:
    if "s3" not in fs.protocol:
        found = fs.find(prefix.rpartition("/")[0], detail=True).values()
        yield from (info for info in found if info["name"].startswith(prefix))
        return
    for name, described in list_objects(fs, prefix):
        yield {"name": name, "size": described["Size"], "ETag": described.get("ETag")}
