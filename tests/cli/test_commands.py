import json

import pytest
from safetensors.numpy import load_file

import mmstitch
from mmstitch import Chat
from tests.support.origin import serving_origin
from tests.support.pictures import data_url, png, sha256
from tests.support.processes import free_ports, run
from tests.support.reference import FLOAT32_PARITY, relative_error

WIDE, TALL = png(90, 40, seed=201), png(30, 70, seed=201)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "wide é.png").write_bytes(WIDE)
    (tmp_path / "tall.png").write_bytes(TALL)
    (tmp_path / "cut.png").write_bytes(TALL[:-1000])
    return tmp_path


def assert_fails_in_one_line(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_tokenize_prints_the_references_ids_in_each_form(tiny, reference, files):
    text = reference.text(Chat.question("What?", 2))
    ids = ",".join(map(str, reference.processor.tokenizer.encode(text)))
    expected = reference.token_ids("What?", [WIDE, TALL])
    command = ("tokenize", "--model", tiny, "--image", "wide é.png", "--image", "30x70")

    printed = json.loads(run(*command, "--json", "What?", cwd=files).stdout)
    assert printed["token_ids"] == expected
    wide, tall = printed["images"]
    assert (wide["sha256"], wide["width"], wide["height"]) == (sha256(WIDE), 90, 40)
    assert wide["embedding_count"] + tall["embedding_count"] == expected.count(3)
    assert wide["placements"][0]["offset"] == expected.index(2)
    for form in (("--raw", text), ("--ids", ids)):
        assert run(*command, *form, cwd=files).stdout == ",".join(map(str, expected)) + "\n"


def test_a_variable_sets_a_flag_and_the_flag_wins(tiny):
    variables = {"MMSTITCH_MODEL": tiny, "MMSTITCH_IMAGE_OPTIONS": "longest_edge=32"}
    for flags, rows in [((), 16), (("--image-options", "longest_edge=64"), 80)]:
        result = run("tokenize", "--image", "9x9", "--json", *flags, "", **variables)
        assert json.loads(result.stdout)["images"][0]["embedding_count"] == rows


def test_embed_writes_one_tensor_for_each_image(tiny, reference, files):
    command = ("embed", "--model", tiny, "--dtype", "float32", "--out", "rows.safetensors")
    assert run(*command, "wide é.png", "tall.png", cwd=files).returncode == 0
    tensors = load_file(files / "rows.safetensors")
    assert sorted(tensors) == ["0", "1"]
    for name, image in zip("01", (WIDE, TALL), strict=True):
        assert relative_error(tensors[name], reference.embedding(image)) < FLOAT32_PARITY


def test_embed_names_a_broken_file_and_writes_nothing(tiny, files):
    result = run(
        "embed", "--model", tiny, "--out", "o.safetensors", "tall.png", "cut.png", cwd=files
    )
    assert_fails_in_one_line(result, "cut.png: the PNG file is damaged")
    assert not (files / "o.safetensors").exists()


def test_ask_prints_the_answer_and_reports_on_standard_error(stack, reference, files):
    command = ("ask", "--gateway", stack.gateway, "--image", "wide é.png", "--max-tokens", 8)
    for cache in ("miss", "memory"):
        result = run(*command, "What?", cwd=files)
        assert (
            result.stdout.splitlines()
            == f"{reference.greedy('What?', [WIDE], 8)[1]}\n".splitlines()
        )
        assert f"wide é.png: cache {cache}" in result.stderr


def test_ask_takes_an_image_by_url_and_then_by_hash(stack, reference):
    image = png(50, 40, seed=202)
    command = ("ask", "--gateway", stack.gateway, "--max-tokens", 4, "What?")
    assert_fails_in_one_line(
        run(*command, "--image", f"sha256:{sha256(image)}"), "not in the cache"
    )
    with serving_origin(image, {}) as origin:
        names = [f"http://{origin.host}/moved", data_url(image)]
        assert run(*command, "--image", names[0]).returncode == 0
        names += [sha256(image).upper(), f" sha256:{sha256(image)}\r"]
        result = run(*command, *(f"--image={name}" for name in names))
    expected = reference.greedy("What?", [image] * 4, 4)[1]
    assert result.stdout.splitlines() == f"{expected}\n".splitlines()


def test_the_version_is_printed():
    result = run("--version")
    assert (result.returncode, result.stdout) == (0, f"mmstitch {mmstitch.__version__}\n")


def test_a_second_model_warns_and_wins(tiny, reference):
    result = run("tokenize", "--model", "./first", "--model", tiny, "Hi")
    assert result.stdout == ",".join(map(str, reference.token_ids("Hi"))) + "\n"
    assert f"using the last, {tiny}, and not ./first" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tokenize", "x"], "--model (or MMSTITCH_MODEL): Field required"),
        (["tokenize", "--model", "./nowhere", "x"], "there is no such folder"),
        (["up", "--model", "nobody/nothing", "--port", "PORT"], "the model 'nobody/nothing'"),
        (["tokenize", "--model", "m", "--image", "no.png", "x"], "cannot read no.png"),
        (["tokenize", "--model", "m", "--ids", "1,two"], "not 'two'"),
        (["embed", "--model", "m", "--out", "tall.png", "cut.png"], "will not overwrite tall.png"),
        (["up", "--model", "m", "--dtype", "int8"], "--dtype"),
        (["ask", "--video", "http://127.0.0.1:PORT/a.mp4", "x"], "a.mp4: cannot download it"),
        (["ask", "--gateway", "localhost", "x"], "an address is HOST:PORT"),
        (["ask", "--gateway", "127.0.0.1:PORT", "x"], "cannot reach the gateway at 127.0.0.1"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(files, arguments, cause):
    port = str(free_ports(4))
    arguments = [argument.replace("PORT", port) for argument in arguments]
    assert_fails_in_one_line(run(*arguments, cwd=files, HF_HUB_OFFLINE=1), cause)
