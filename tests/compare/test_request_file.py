import base64
import gzip
import json
import tracemalloc

import pytest

from mmstitch.errors import InvalidRequestError
from mmstitch_cli import text_files
from mmstitch_cli.compare import request_file
from mmstitch_cli.compare.cases import Case
from mmstitch_cli.compare.request_file import read_requests
from mmstitch_cli.compare.traffic import Traffic

BODY = {"messages": [{"role": "user", "content": "café \u2028 \x85 你好 🙂"}]}
LINE = json.dumps(BODY, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(data, name="requests.jsonl"):
        (tmp_path / name).write_bytes(data)
        return list(read_requests(str(tmp_path / name)))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, end):
    batch = json.dumps({"custom_id": "b", "url": "/v1/chat/completions", "body": BODY})
    text = end.join([LINE, "", " \t", f"\ufeff{LINE} ", batch])
    expected = [Case(name, BODY) for name in ("line 1", "line 4", "line 5 ('b')")]
    assert read(text.encode(encoding)) == expected
    assert read(gzip.compress(text.encode(encoding)), "requests.jsonl.gz") == expected


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"messages": [}', "it is not JSON: Expecting value: column 15"),
        (b'{"prompt": "Hi"}', "not a chat request"),
        (b'{"messages": ["Hi"]}', "not a chat request"),
        (b"7", "not a chat request"),
        (b'{"url": "/v1/embeddings", "body": {}}', "it is for '/v1/embeddings'"),
        ('{"messages": [{"content": "café"}]}'.encode("cp1252"), "not UTF-8"),
        (b" " * 500 + b"{}", "longer than"),
    ],
)
def test_a_bad_line_is_named_and_costs_no_other(read, monkeypatch, line, problem):
    monkeypatch.setattr(request_file, "_MAX_LINE_CHARACTERS", 200)
    first, bad, last = read(b"\n".join([LINE.encode(), line, LINE.encode()]))
    assert (first, bad.name, last) == (Case("line 1", BODY), "line 2", Case("line 3", BODY))
    assert problem in bad.problem


@pytest.mark.parametrize("text", [json.dumps([BODY]), json.dumps(BODY, indent=1)])
def test_a_json_document_is_refused_as_a_whole(read, text):
    with pytest.raises(InvalidRequestError, match="not one request to a line"):
        read(text.encode())


def test_a_line_and_its_end_may_span_blocks(read, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 1)
    assert read(f"{LINE}\r\n{LINE}\r".encode()) == [Case("line 1", BODY), Case("line 2", BODY)]


@pytest.mark.parametrize(
    "data", [LINE.encode("utf-16-be"), LINE.encode("utf-32"), gzip.compress(LINE.encode(), mtime=0)]
)
def test_a_file_that_is_not_text_is_refused_as_a_whole(read, data):
    with pytest.raises(InvalidRequestError, match="is not UTF-8 text"):
        read(data)


def with_parts(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_a_large_file_is_never_held(tmp_path):
    line = json.dumps(with_parts({"image_url": "data:;base64," + "A" * 100_000}))
    (tmp_path / "large.jsonl").write_text(f"{line}\n" * 200)
    traffic = Traffic()
    tracemalloc.start()
    for case in read_requests(str(tmp_path / "large.jsonl")):
        traffic.add(case)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (traffic.files, traffic.repeats) == (200, 199)
    assert peak < 20 * len(line)


def test_the_null_keys_of_a_tables_export_are_no_files():
    nulls = {"text": None, "image_url": None, "video_url": None}
    text = nulls | {"type": "text", "text": "What?"}
    video = nulls | {"type": "video_url", "video_url": {"url": "https://example.com/a.mp4"}}
    traffic = Traffic()
    for body in (with_parts(text), with_parts(video, text)):
        traffic.add(Case("", body))
    assert (traffic.with_media, traffic.files, traffic.videos, traffic.repeats) == (1, 1, 1, 0)


def test_an_image_is_a_repeat_however_it_is_written():
    file = bytes(range(256))
    parts = [
        {"image_url": {"url": f"data:image/png;base64,{base64.encodebytes(file).decode()}"}},
        {"image_url": f"data:;base64,{base64.urlsafe_b64encode(file).decode().rstrip('=')}"},
        {"image_url": {"url": "https://example.com/a.png"}, "uuid": "a"},
        {"type": "image_url", "uuid": "a"},
        {"type": "image_url", "image_url": {"url": "https://example.com/b.png"}},
    ]
    traffic, repeats = Traffic(), []
    for part in parts:
        traffic.add(Case("", with_parts(part, "What?")))
        repeats.append(traffic.repeats)
    assert repeats == [0, 1, 1, 2, 2]
