"""Data sets as they come: Parquet, zip, JSON arrays and gzipped lists, with the user's own IDs."""

import gzip
import io
import json
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from mmstitch.settings import WarmSettings
from mmstitch_cli.warm.fetching import Fetcher
from mmstitch_cli.warm.items import NotAnImageError
from mmstitch_cli.warm.names import Columns
from mmstitch_cli.warm.sources import Shard, Sources
from tests.support.pictures import png

A, B = png(8, 8, seed=1), png(8, 8, seed=2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "b.png").write_bytes(B)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(given, /, **columns):
    """Each item's ID with its bytes, "skipped", or its error's text."""
    sources = Sources(
        fetcher=Fetcher(WarmSettings.load(), takes_video=False),
        shard=Shard(),
        columns=Columns(**columns),
        encoding="utf-8",
        replay=lambda name, stamp: None,
        on_opening=lambda name: None,
    )
    found = []
    for item in sources.items([given] if isinstance(given, str) else given):
        try:
            found.append((item.id, item.fetch(None).data))
        except Exception as error:
            found.append((item.id, "skipped" if isinstance(error, NotAnImageError) else str(error)))
    return found


def save(name, **columns):
    parquet.write_table(pa.table(columns), name, row_group_size=1)
    return name


@pytest.mark.parametrize(
    "columns",
    [
        {"picture_data": [{"bytes": A, "path": "lost.png"}, {"bytes": None, "path": "b.png"}]},
        {"jpg": [A, B], "caption": ["One", "Two"]},
        {"image": [A, B], "md5": [b"1", b"2"], "url": ["https://a.invalid/a.png"] * 2},
        {"where": ["a.png", " b.png"], "source": ["Own", "Own"], "md5": [b"1", b"2"]},
        {"file_name": pa.array(["a.png", "b.png"]).dictionary_encode()},
        {"images": [[{"bytes": A, "path": None}], [{"bytes": B, "path": None}]]},
    ],
)
def test_a_parquet_files_column_is_found(columns):
    assert read(save("set.parquet", key=[7, 8], **columns), kept="key") == [(7, A), (8, B)]


def test_parquet_that_leaves_a_doubt_asks_for_the_column_by_name():
    name = save("set.parquet", left=["a.png"], right=["b.png"])
    ((_, problem),) = read(name)
    assert problem == "the columns left and right could both be meant; choose with --column"
    assert read(name, source="right") == [(None, B)]
    assert "no column 'sku' for --keep-column" in read(name, source="left", kept="sku")[0][1]


def test_a_folders_parquet_is_read_unless_it_has_no_images(folder):
    (folder / "set").mkdir()
    save("set/train.parquet", image=[[A, B], [], None])
    save("set/labels.parquet", label=[1, 2])
    assert sorted(map(repr, read("set"))) == sorted(
        map(repr, [(None, A), (None, B), *[(None, "skipped")] * 3])
    )
    assert "no column holds images" in read("set/labels.parquet")[0][1]


def test_parquet_that_lists_itself_or_is_cut_short_fails_alone(folder):
    assert read(save("set.parquet", path=["set.parquet", "a.png"])) == [
        (None, "skipped"),
        (None, A),
    ]
    (folder / "cut.parquet").write_bytes((folder / "set.parquet").read_bytes()[:-20])
    broken, sound = read(["cut.parquet", "a.png"])
    assert "arquet" in broken[1]
    assert sound == (None, A)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "SKU,path\n007,a.png\nx,b.png\n"),
        ("l.jsonl", '{"sku": "007", "path": "a.png"}\n{"sku": "x", "path": "b.png"}'),
        ("l.json", '[{"sku": "007", "path": "a.png"}, {"sku": "x", "path": "b.png"}]'),
    ],
)
def test_a_list_keeps_the_users_ids_also_in_gzip(folder, name, text, compress):
    path = folder / (f"{name}.gz" if compress else name)
    path.write_bytes(gzip.compress(text.encode()) if compress else text.encode())
    assert read(path.name, kept="sku") == [("007", A), ("x", B)]


def test_a_json_array_is_read_across_chunks_up_to_where_it_is_cut(folder):
    rows = [{"path": "a.png", "caption": "é" * 30_000}] * 5
    (folder / "l.json").write_text(json.dumps(rows, ensure_ascii=False)[:-50], encoding="utf-8")
    *whole, (_, problem) = read("l.json")
    assert whole == [(None, A)] * 4
    assert problem.startswith("it is not JSON after 4 value(s)")


def test_a_damaged_member_of_a_zip_file_fails_alone(folder):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.mkdir("set")
        archive.writestr("set/a.png", A)
        archive.writestr("__MACOSX/set/._a.png", b"attributes")
        archive.writestr("set/b.png", B, zipfile.ZIP_DEFLATED)
    (folder / "set.zip").write_bytes(file.getvalue().replace(A, A[:-1] + b"x"))
    (_, problem), *rest = read("set.zip")
    assert "CRC" in problem
    assert rest == [(None, "skipped"), (None, B)]
