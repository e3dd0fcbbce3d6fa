"""Data sets as they come: Parquet, zip, JSON arrays and gzipped lists, with the user's own IDs."""

import gzip
import io
import json
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from mmstitch.settings import WarmSettings
from mmstitch_cli.warm.archives import read_archive
from mmstitch_cli.warm.fetching import Fetcher
from mmstitch_cli.warm.items import NotAnImageError
from mmstitch_cli.warm.names import Columns
from mmstitch_cli.warm.sources import Shard, Sources
from tests.support.pictures import data_url, png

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
        {"images": [{"bytes": [A], "path": [None]}, {"bytes": [None], "path": ["b.png"]}]},
        {"path": ["dbfs:/a.png", "dbfs:/b.png"], "content": [A, B]},  # from Spark
        {"image.bytes": [A, B], "image.path": ["lost.png"] * 2},
        {"jpg": [A, B], "source": ["Own", "Own"], "md5": [b"BM" * 8] * 2},
        {"image": pa.array([A, B], pa.binary_view())},
        {"where": pa.array(["a.png", "b.png"], pa.string_view())},
        {"picture": [{"url": "a.png", "width": 8}, {"url": "b.png", "width": 8}]},
        {"inline": [data_url(A), data_url(B)]},
    ],
)
def test_a_parquet_files_column_is_found(columns):
    assert read(save("set.parquet", key=[7, 8], **columns), kept="key") == [(7, A), (8, B)]


@pytest.mark.parametrize("name", ["set.pq", "set.parq", "set.parquet.gzip"])
def test_parquet_has_other_endings_too(name):
    assert read(save(name, image=[A])) == [(None, A)]


def test_parquet_that_is_not_read_says_why():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.write(save("part-0", image=[A]), "set.parquet")
    assert read("part-0")[0][1].startswith("it is a Parquet file")
    assert read("set.zip") == [(None, "skipped")]


def test_bare_base64_fails_by_its_row_and_is_not_echoed():
    ((_, problem),) = read(save("set.parquet", image=["iVBORw0K" * 1000]))
    assert problem == "it is too long for a path; base64 is read only within a data URL"


@pytest.mark.parametrize(
    ("cells", "ids"),
    [([7.0, float("nan")], [7, None]), ([b"\x00\xab", None], ["00ab", None])],
)
def test_ids_of_other_types_are_ones_that_can_be_joined_on(cells, ids):
    assert read(save("set.parquet", key=cells, image=[A, B]), kept="key") == [
        (ids[0], A),
        (ids[1], B),
    ]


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
    save("set/empty.parquet", image=pa.array([], pa.binary()))
    assert sorted(map(repr, read("set"))) == sorted(
        map(repr, [(None, A), (None, B), *[(None, "skipped")] * 4])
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


def test_a_gzip_file_with_no_other_ending_is_a_list(folder):
    (folder / "urls.gz").write_bytes(gzip.compress(b"a.png\n"))
    assert read("urls.gz") == [(None, A)]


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


def test_a_name_that_macos_zipped_without_the_flag_for_utf_8_stays_as_it_was():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("caf__.png", A)
    unflagged = io.BytesIO(file.getvalue().replace(b"caf__", "café".encode()))
    fetcher = Fetcher(WarmSettings.load(), takes_video=False)
    (item,) = read_archive(unflagged, "set.zip", None, fetcher, lambda name: True)
    assert item.name == "set.zip::café.png"
