"""Lists as editors and spreadsheets save them."""

import gzip
import io

import pytest

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.warm.lists import read_list
from mmstitch_cli.warm.names import Columns

A, B = "photos/café 1.jpg", "https://example.com/w_1,h_2/b?id=7"


def read(text, name="list.csv", column=None, encoding="utf-8"):
    data = text if isinstance(text, bytes) else text.encode()
    entries = read_list(io.BytesIO(data), name, Columns(column), encoding)
    return [(e.problem and e.line) or e.text for e in entries if not e.may_be_heading]


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", f"{A}\n{B}"),
        ("l.txt", f'# last week, see a.jpg\n\n  "{A}"  \n{B}\t\n\n'),
        ("l.txt", f"id\tpath\n1\t{A}\n2\t{B}\n"),
        ("l.csv", f'path\n{A}\n"{B}"\n'),
        ("l.csv", f"URL\n{A}\n{B}\n"),
        ("l.csv", f'{A}\n"{B}"\n'),
        ("l.csv", f'id,Image URL,caption\n1,{A},"two\nlines, too"\n2,"{B}",\n'),
        ("l.csv", f'id, path\n1, {A}\n2, "{B}"\n'),
        ("L.CSV", f"sep=;\nscore;file_name\n1,5;{A}\n2,5;{B}\n"),
        ("l.csv", f"Photos;;\nExported 1 May;;\n;;\nid;path;note\n1;{A};\n;;\n2;{B};x\n;;\n"),
        ("l.csv", f"Nr;Bild\n1;{A}\n2;{B}\n"),
        ("l.csv", f"1,5;{A}\n2,5;{B}\n"),
        ("l.csv", f'source,where\nUnsplash,{A}\nOwn,"{B}"\n'),
        ("l.csv", f'id,path\n1,{A}\nid,path\n2,"{B}"\n'),
        ("l.tsv", f"{A}\t1\n{B}\t2\n"),
        ("l.jsonl", f'{{"id": 1, "path": "{A}"}}\n\n{{"image_url": {{"url": "{B}"}}}}\n'),
        ("l.jsonl", f'"{A}"\n{{"images": ["{B}"]}}'),
        ("stdin", f'{{ "image": "{A}" }}\n{{ "image": "{B}" }}\n'),
        ("stdin", f'id,path\n1,{A}\n2,"{B}"\n'),
        ("stdin", f"{A}\n{B}\n"),
        ("l.json", f'[\n  {{"id": 1.5, "image": "{A}"}},\n  {{"id": 2, "image": "{B}"}}\n]\n'),
        ("stdin", f' ["{A}", "{B}"]'),
        ("l.json", f'{{"image": "{A}"}}\n{{"image": "{B}"}}'),
        ("l.csv", f'id,Video URL\n1,{A}\n2,"{B}"\n'),
        ("l.csv", f'video,image\na.mp4,{A}\nb.mp4,"{B}"\n'),
        ("l.jsonl", f'{{"video": "{A}"}}\n{{"video": "b.mp4", "image": "{B}"}}'),
    ],
)
def test_each_way_of_saving_gives_the_same_sources(name, text, newline, saved_as):
    assert read(text.replace("\n", newline).encode(saved_as), name) == [A, B]


def test_a_long_list_loses_no_line_at_the_edges_of_its_buffers():
    names = [f"é{index}.png" for index in range(30000)]
    assert read("\r\n".join(["path", *names])) == names


def test_another_encoding_must_be_named():
    data = f"{A}\n".encode("cp1252")
    with pytest.raises(InvalidRequestError, match="--encoding"):
        read(data, "l.txt")
    assert read(data, "l.txt", encoding="windows-1252") == [A]


@pytest.mark.parametrize(
    ("text", "cause", "column"),
    [
        (f"path,url\n{A},https://example.com/a\n", "columns path and url", "PATH"),
        (f"thumb.jpg,{A}\n", "columns 1 and 2", "2"),
    ],
)
def test_two_likely_columns_need_a_choice(text, cause, column):
    with pytest.raises(InvalidRequestError, match=f"{cause} .* --column"):
        read(text)
    assert read(text, column=column) == [A]


def test_a_table_without_sources_says_so():
    with pytest.raises(InvalidRequestError, match="no column holds"):
        read("a,b\n1,2\n")
    with pytest.raises(InvalidRequestError, match="no column 'c'"):
        read("a,b\n1,2\n", column="c")


def test_a_bad_line_of_json_fails_alone():
    assert read(f'{{"path": \n{{"id": 1}}\n{{"path": 7}}\n"{A}"\n', "l.jsonl") == [1, 2, 3, A]


@pytest.mark.parametrize("empty", ['{"image": null}', '{"image": []}', '{"text": "Hello"}', "null"])
def test_a_json_row_without_an_image_is_an_empty_cell(empty):
    assert read(f'[{{"image": "{A}"}}, {empty}, {{"thumb": "a.png"}}]', "l.json") == [A, "", 3]


def test_a_json_array_may_start_with_null_and_hold_large_numbers_and_structs():
    image = f'{{"bytes": null, "path": "{A}"}}'
    text = f'[\n null,\n {{"hash": {2**64 - 1}, "image": {image}}}\n]'
    assert read(text, "l.json") == ["", A]


def test_a_json_array_with_nan_says_so():
    with pytest.raises(InvalidRequestError, match="JSON has no NaN"):
        read('[{"image": "a.png", "score": NaN}]', "l.json")


def test_gzip_goes_by_the_bytes_and_not_by_the_name():
    assert read(gzip.compress(A.encode()), "stdin") == read(A, "unzipped.txt.gz") == [A]


def test_a_quote_that_is_never_closed_is_an_error_and_not_the_silent_end_of_the_list():
    with pytest.raises(InvalidRequestError, match="from line 3 on"):
        read('url\tcaption\na.png\tfine\nb.png\t"Sunset over\nc.png\tlost\n', "l.tsv")


def test_a_row_that_looks_like_a_header_is_data_below_one():
    assert read("path,kind\nblobs/a,scan\nblobs/b,photo\n") == ["blobs/a", "blobs/b"]
