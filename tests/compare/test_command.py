"""`mmstitch compare` on real sockets. transformers stands in for stock vLLM."""

import asyncio
import json
import sys
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from mmstitch_cli.compare import servers as server_calls
from mmstitch_cli.main import app
from tests.support.certificates import issue
from tests.support.chat_server import chat_server
from tests.support.checkpoints import altered, with_tensors
from tests.support.origin import serving_origin
from tests.support.pictures import as_file, data_url, picture, png
from tests.support.processes import free_ports, run
from tests.support.reference import Reference
from tests.support.vllm import user

WIDE, TALL = png(90, 40), png(30, 70)
TEXT = {"messages": [user("Hello")]}
WITH_IMAGE = {"messages": [user(WIDE, "What?")]}


def compare(gateway_url, vllm_url, *flags):
    """The result gains `report`, if it printed JSON."""
    urls = ["--gateway-url", gateway_url, "--vllm-url", vllm_url]
    arguments = ["compare", *urls, "--max-tokens", 4, "--samples", 0, *flags]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    if "--json" in flags and result.stdout:
        result.report = json.loads(result.stdout)
    return result


def counts(result):
    return [result.report[name] for name in ("requests", "same_prompt_ids", "same_answers")]


@pytest.fixture
def requests(tmp_path):
    def write(*bodies):
        lines = [body if isinstance(body, str) else json.dumps(body) for body in bodies]
        (tmp_path / "requests.jsonl").write_text("\n".join(lines))
        return tmp_path / "requests.jsonl"

    return write


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(chat_server(*arguments, **options))


@pytest.fixture
def ours(serve, reference):
    return serve(reference, "ours", owner="mmstitch")


@pytest.fixture
def stock(serve, reference):
    return serve(reference)


def negated(tiny, folder, part):
    def edit(tensors):
        for name in tensors:
            if part in name and "mlp" in name:
                tensors[name] = -tensors[name]

    return Reference(with_tensors(tiny, folder / "model", edit))


async def test_a_real_gateway_passes_the_probes_and_no_run_finds_anothers_tiles(
    tower, services, tiny, stock, requests, tmp_path
):
    files = issue(tmp_path, "127.0.0.1")
    tls = {"tls_cert": files.cert, "tls_key": files.key}
    gateway = await services.gateway(tiny, api_keys="team:secret", **tls, ready=False)
    flags = (gateway.url.replace("http", "https"), stock.url, "--json", "--api-key", "secret")
    flags += ("--gateway-tls-ca", files.ca)
    result = await asyncio.to_thread(compare, *flags)
    assert (result.exit_code, counts(result)) == (0, [9, 9, 9]), result.output
    assert "compared as text alone" in result.report["notes"][0]

    file = requests({"messages": [user(as_file(picture(96, 96), "JPEG"), "What?")]})
    await asyncio.to_thread(compare, *flags, file)
    for _ in range(2):
        tower.batches.clear()
        result = await asyncio.to_thread(compare, *flags, "--samples", 2, file)
        assert sum(map(len, tower.batches)) == 2 * 10  # nine tiles and the whole, in each copy
        assert result.report["first_token_ms"]["new"]["samples"] == 2
        assert result.report["first_token_ratio"] > 0
        assert "times are transformers'" in " ".join(result.report["notes"])


async def test_a_link_that_only_the_gateway_refuses_is_a_difference(
    services, tiny, stock, requests
):
    gateway = await services.gateway(tiny)
    with serving_origin(WIDE, {}) as origin:
        part = {"type": "image_url", "image_url": {"url": origin.url}}
        file = requests({"messages": [{"role": "user", "content": [part]}]}, TEXT)
        result = await asyncio.to_thread(compare, gateway.url, stock.url, "--json", file)
    assert (result.exit_code, counts(result)) == (1, [2, 1, 1])
    (difference,) = result.report["differences"]
    assert (difference["request"], difference["cause"]) == ("line 1", "refused")
    assert "--allowed-image-hosts" in difference["gateway"]


def test_other_image_options(serve, tiny, ours, requests):
    stock = serve(Reference(tiny, size={"longest_edge": 64}))
    result = compare(ours.url, stock.url, "--json", requests(TEXT, WITH_IMAGE))
    assert (result.exit_code, result.report["causes"]) == (1, {"image_options": 1})
    assert "--image-options" in result.report["differences"][0]["fix"]


def test_another_template_is_shown_where_it_starts(serve, tiny, ours, requests, tmp_path):
    template = altered(tiny, tmp_path / "model") / "chat_template.jinja"
    template.write_text(template.read_text().replace("Assistant:", "Robot:"))
    stock = serve(Reference(template.parent))
    result = compare(ours.url, stock.url, requests(TEXT, WITH_IMAGE))
    assert result.exit_code == 1
    assert "2 difference(s): another chat template" in result.stdout
    lines = [line.split(maxsplit=1) for line in result.stdout.splitlines() if line[:4] == "    "]
    assert [side for side, text in lines if "Assist" in text] == ["gateway"] * 2
    assert [side for side, text in lines if "Robot" in text] == ["vLLM"] * 2


@pytest.mark.parametrize(
    ("part", "cause"), [("vision_model", "tower"), ("text_model", "language_model")]
)
def test_other_weights_are_traced_to_their_half_of_the_model(
    serve, tiny, ours, requests, tmp_path, part, cause
):
    stock = serve(negated(tiny, tmp_path, part))
    result = compare(ours.url, stock.url, "--json", requests(WITH_IMAGE))
    assert (result.exit_code, counts(result)) == (1, [1, 1, 0])
    assert result.report["causes"] == {cause: 1}


def test_each_line_counts_once_and_no_probe_runs(ours, stock, requests):
    batch = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": WITH_IMAGE}
    two = {"messages": [user(WIDE, TALL, "Which?")]}
    result = compare(ours.url, stock.url, "--json", requests(WITH_IMAGE, "", batch, TEXT, two))
    assert (result.exit_code, counts(result)) == (0, [4, 4, 4])
    assert len(ours.chats) == len(stock.chats) == 4
    assert result.report["repeat_share"] == 2 / 4


def test_a_limit_sends_the_first_lines_and_counts_repeats_in_all(ours, stock, requests):
    result = compare(ours.url, stock.url, "--json", "--limit", 1, requests(*[WITH_IMAGE] * 4))
    assert (counts(result), result.report["repeat_share"]) == ([1, 1, 1], 3 / 4)


def test_a_request_is_made_greedy_and_goes_under_each_servers_own_name(ours, stock, requests):
    for server in (ours, stock):
        server.cards.append({"id": "tuned", "parent": "base"})
    sampled = {"model": "gpt-4o", "stream": True, "stream_options": {}, "n": 3, "temperature": 1}
    file = requests(TEXT | sampled, TEXT | {"model": "tuned", "max_completion_tokens": 2})
    assert compare(ours.url, stock.url, file).exit_code == 0
    for server, name in [(ours, "ours"), (stock, "served")]:
        sent = [(chat["model"], chat["max_tokens"], chat["temperature"]) for chat in server.chats]
        assert sent == [(name, 4, 0), ("tuned", 2, 0)]
        assert server.chats[0].keys().isdisjoint({"stream", "stream_options", "n"})


def test_no_timed_request_can_hit_a_cache_that_another_side_or_run_has_filled(stock, requests):
    with serving_origin(WIDE, {}) as origin:
        part = {"type": "image_url", "image_url": {"url": origin.url}, "uuid": "known"}
        file = requests({"messages": [{"role": "user", "content": [part]}]})
        for _ in range(2):
            result = compare(stock.url, stock.url, "--samples", 2, file)
    assert "says nothing of mmstitch" in result.stdout
    assert len({chat["cache_salt"] for chat in stock.chats}) == len(stock.chats)
    timed = [chat["messages"][0]["content"][0] for chat in stock.chats if chat["max_tokens"] == 1]
    urls = [part["image_url"]["url"] for part in timed if "uuid" not in part]
    # Two runs, of two samples, on two sides: each copy is sent new, and then once more.
    assert [urls.count(url) for url in set(urls)] == [2] * 8
    assert data_url(WIDE) not in urls


def test_an_estimate_that_is_missing_is_explained(ours, stock, requests):
    flags = ("--json", "--samples", 1, "--limit", 1)
    for bodies, kind in [((TEXT, WITH_IMAGE), "with"), ((WITH_IMAGE, TEXT), "without")]:
        report = compare(ours.url, stock.url, *flags, requests(*bodies)).report
        assert report["verdict"] is None
        assert f"No request {kind} an image was timed" in " ".join(report["notes"])


@pytest.mark.parametrize("samples", [0, 1])
def test_without_images_it_would_not_pay(ours, stock, requests, samples):
    result = compare(ours.url, stock.url, "--samples", samples, requests(TEXT))
    assert result.exit_code == 0
    assert result.stdout.endswith("mmstitch would not pay: no request has an image.\n")


def test_what_vllm_refuses_is_skipped_but_nothing_compared_is_no_pass(ours, stock, requests):
    stock.refuse = lambda body: "tools" in body and (400, "It needs a\nparser.")
    with_tools = TEXT | {"tools": []}
    result = compare(ours.url, stock.url, "--json", requests(with_tools, TEXT))
    assert (result.exit_code, counts(result), result.report["skipped"]) == (0, [1, 1, 1], 1)
    assert "line 1, which vLLM refuses with 400: It needs a parser." in result.report["notes"][0]

    for file, why in [((with_tools,), "vLLM refused every request"), ((), "has no request")]:
        result = compare(ours.url, stock.url, requests(*file))
        assert result.exit_code == 2
        assert why in result.stderr


def test_a_file_of_which_only_the_text_was_compared_is_no_pass(ours, stock, requests):
    stock.refuse = lambda body: "image_url" in json.dumps(body) and (400, "It is too long.")
    result = compare(ours.url, stock.url, "--json", requests(TEXT, WITH_IMAGE))
    assert (result.exit_code, counts(result)) == (2, [1, 1, 1])
    assert "no image was compared" in result.stderr


def test_a_vllm_without_its_tower_is_no_pass(ours, stock, requests):
    refusal = (400, "At most 0 image(s) may be provided in one prompt.")
    stock.refuse = lambda body: "image_url" in json.dumps(body) and refusal
    result = compare(ours.url, stock.url, requests(TEXT, WITH_IMAGE))
    assert result.exit_code == 2
    assert "--limit-mm-per-prompt" in result.stderr


def test_a_bad_line_is_named_and_the_others_go_on(ours, stock, requests):
    result = compare(ours.url, stock.url, "--json", requests(TEXT, "", '{"messages": [', TEXT))
    assert (result.exit_code, counts(result)) == (2, [2, 2, 2])
    assert "requests.jsonl, line 3: it is not JSON" in result.stderr


def test_a_server_that_goes_away_leaves_a_report_and_no_verdict(ours, stock, requests, monkeypatch):
    monkeypatch.setattr(server_calls, "_RETRY_SECONDS", [0])
    statuses = iter([429, None, 503, 503])
    ours.refuse = lambda _: (status := next(statuses)) and (status, "No encoder answers.")
    result = compare(ours.url, stock.url, "--json", requests(TEXT, TEXT))
    assert (result.exit_code, counts(result)) == (2, [1, 1, 1])
    assert "keeps answering 503: No encoder answers." in result.stderr


@pytest.mark.parametrize(
    "failure", [(502, "<html>Bad Gateway</html>"), (500, "EngineCore encountered an issue.")]
)
def test_a_vllm_that_has_died_refuses_nothing(ours, stock, requests, monkeypatch, failure):
    monkeypatch.setattr(server_calls, "_RETRY_SECONDS", [0])
    stock.refuse = lambda _: len(stock.chats) > 1 and failure
    result = compare(ours.url, stock.url, "--json", requests(TEXT, TEXT, TEXT))
    assert (result.exit_code, counts(result), result.report["skipped"]) == (2, [1, 1, 1], 0)
    assert f"keeps answering {failure[0]}" in result.stderr


def test_a_difference_stands_when_a_server_goes_away_but_a_refusal_does_not(
    serve, tiny, ours, requests, monkeypatch
):
    monkeypatch.setattr(server_calls, "_RETRY_SECONDS", [])
    stock = serve(Reference(tiny, size={"longest_edge": 64}))
    for first, status, closing in [(None, 1, "DIFFERENT"), ((502, "It failed."), 2, "INCOMPLETE")]:
        replies = iter([first, (503, "No encoder answers.")])
        ours.refuse = lambda _, replies=replies: next(replies)
        result = compare(ours.url, stock.url, requests(WITH_IMAGE, TEXT))
        assert result.exit_code == status
        assert result.stdout.splitlines()[-1].startswith(closing)
        assert "keeps answering 503" in result.stderr


async def test_a_gateway_without_a_language_model_is_no_difference(services, tiny, stock, requests):
    gateway = await services.gateway(tiny, backend="none")
    result = await asyncio.to_thread(compare, gateway.url, stock.url, "--json", requests(TEXT))
    assert (result.exit_code, result.report["differences"]) == (2, [])
    assert "start it with --backend vllm" in result.stderr


async def test_the_gateways_grpc_port_is_named_as_such(services, tiny, stock):
    gateway = await services.gateway(tiny, backend="none")
    result = await asyncio.to_thread(compare, gateway.address, stock.url)
    assert result.exit_code == 2
    assert "a port for gRPC" in result.stderr


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_is_taken_as_it_is_typed(ours, stock, requests, ending):
    bare = stock.url.removeprefix("http://")
    assert compare(ours.url + ending, bare + ending, requests(TEXT)).exit_code == 0


def test_each_key_goes_to_its_own_server_alone(ours, stock, requests):
    ours.key, stock.key = "first", "second"
    command = (ours.url, stock.url, requests(TEXT), "--api-key", "first")
    result = compare(*command)
    assert result.exit_code == 2
    assert "needs a key: give --vllm-api-key" in result.stderr
    assert compare(*command, "--vllm-api-key", "second").exit_code == 0
    assert (ours.keys_shown, stock.keys_shown) == ({"Bearer first"}, {None, "Bearer second"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["{ours}", "{closed}"], "cannot reach vLLM at"),
        (["{closed}", "{stock}"], "check --gateway-url"),
        (["{ours}", "{stock}/api"], "lists no models (404: Not Found)"),
        (["{stock}", "{ours}"], "swap them"),
        (["redis://127.0.0.1", "{stock}"], "--gateway-url (or MMSTITCH_GATEWAY_URL)"),
        (["{ours}", "{stock}", "missing.jsonl"], "cannot read missing.jsonl"),
    ],
)
def test_a_mistake_is_one_line_and_not_the_status_of_a_difference(ours, stock, arguments, cause):
    urls = {"ours": ours.url, "stock": stock.url, "closed": f"127.0.0.1:{free_ports()}"}
    result = compare(*(argument.format(**urls) for argument in arguments))
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_it_reads_standard_input_and_runs_without_torch(ours, stock):
    program = "import sys; sys.modules['torch'] = None; from mmstitch_cli.main import main; main()"
    flags = ("--gateway-url", ours.url, "--vllm-url", stock.url, "--samples", 1, "--max-tokens", 2)
    line = json.dumps(WITH_IMAGE)
    result = run("-c", program, "compare", *flags, "-", program=sys.executable, stdin=line)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Same answers     1 of 1" in result.stdout
