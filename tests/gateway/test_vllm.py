"""What the gateway sends to vLLM, and what it makes of the replies."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack

import numpy as np
import pytest

from mmstitch import Chat, ImagePart, Message, Sampling, Size, errors
from mmstitch.cache import direct
from mmstitch.settings import BackendSettings
from mmstitch.types.results import Dtype, Embedding
from mmstitch_gateway.backends.vllm import bodies
from mmstitch_gateway.backends.vllm.families import VllmInput
from mmstitch_gateway.backends.vllm.items import MultimodalItem
from mmstitch_gateway.peers.encoder import EncoderPeer
from tests.support.certificates import issue
from tests.support.checkpoints import BUILDERS
from tests.support.pictures import png
from tests.support.processes import free_ports
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.relay import relay
from tests.support.services import eventually
from tests.support.stand_in import StandIn, decode_item, error
from tests.support.vllm import joined, said, user

WIDE, TALL = png(90, 40), png(30, 70)
STREAM = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def stand_in(services, tiny):
    async def start(model=tiny, **options):
        server = StandIn(model, **options)
        held = await services.enter_async_context(AsyncExitStack())
        await held.enter_async_context(server.running())
        server.stop = held.aclose
        return server

    return start


@pytest.fixture
def in_front(services, tiny):
    async def start(*servers, model=tiny, redis=None, connector_port=None, **settings):
        encoder = await services.encoder(
            model, redis_url=redis and redis.url, connector_port=connector_port
        )
        urls = [server.url for server in servers]
        gateway = await services.gateway(
            model, None, [encoder.address], backend="vllm", backend_url=urls, **settings
        )

        async def post(*messages, **fields):
            body = {"messages": messages or [user(WIDE, "What?")], **fields}
            return await gateway.http.post("/v1/chat/completions", json=body)

        gateway.post = post
        return gateway

    return start


def placed_rows(request):
    """By prompt position, the rows that an inline request puts there."""
    features, rows = request["features"], {}
    ((modality, items),) = features["kwargs_data"].items()
    for place, item in zip(features["mm_placeholders"][modality], items, strict=True):
        tensors, _ = decode_item(item)
        values = tensors["image_embeds" if modality == "image" else "embedding"]
        positions = range(place["offset"], place["offset"] + place["length"])
        rows |= dict(zip(positions, values, strict=True))
    return rows


async def test_inline_the_references_ids_and_rows_arrive(stand_in, in_front, reference):
    server = await stand_in()
    gateway = await in_front(server, backend_api_key=" secret\n")
    reply = joined(await gateway.post(user(WIDE, TALL, "What?")))
    (request,) = server.generated
    ids, rows = reference.token_ids("What?", [WIDE, TALL]), placed_rows(request)
    assert request["token_ids"] == ids
    assert list(rows) == [i for i, token in enumerate(ids) if token == 3]
    expected = np.concatenate([reference.embedding(WIDE), reference.embedding(TALL)])
    assert relative_error(list(rows.values()), expected) < FLOAT32_PARITY
    assert server.headers[0]["authorization"] == "Bearer secret"
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "An answer"}
    assert [image["cache"] for image in reply["mmstitch"]["images"]] == ["miss", "miss"]


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "paddleocr_vl"])
async def test_each_family_sends_the_rows_that_prepare_gives(stand_in, in_front, checkpoint, name):
    server = await stand_in(checkpoint(name))
    client = (await in_front(server, model=checkpoint(name), backend_transport="inline")).client
    chat = Chat([Message("user", [ImagePart(1), "Or", ImagePart(0), ImagePart(1)])])
    assert (await client.generate(chat, [WIDE, TALL])).text == "An answer"
    prepared, expected = await client.prepare(chat, [WIDE, TALL]), {}
    for image, embedding in zip(prepared.prompt.images, prepared.embeddings, strict=True):
        for run in (run for placement in image.placements for run in placement.runs):
            taken = embedding.numpy()[run.first_row :][: run.length]
            expected |= dict(enumerate(taken, run.offset))
    sent = placed_rows(server.generated[0])
    assert list(sent) == sorted(expected)
    assert all(np.array_equal(sent[position], expected[position]) for position in sent)


async def test_deepseeks_item_is_its_whole_span_with_its_grid(stand_in, in_front, checkpoint):
    server = await stand_in(model := checkpoint("deepseek_v41"))
    await (await in_front(server, model=model)).client.generate("What?", [WIDE])
    (item,) = server.generated[0]["features"]["kwargs_data"]["image"]
    tensors, fields = decode_item(item)
    (rows, columns), length = tensors["llm_grid"], len(tensors["image_embeds"])
    assert (length, rows < columns) == (rows * (columns + 1) + 2, True)
    assert fields["image_embeds"] == ["flat", {"slices": [[[0, length, None]]], "dim": 0}]


async def test_qwens_item_has_its_grid_of_patches(stand_in, in_front, checkpoint):
    server = await stand_in(model := checkpoint("qwen3_vl"))
    await (await in_front(server, model=model)).client.generate("What?", [WIDE])
    tensors, _ = decode_item(server.generated[0]["features"]["kwargs_data"]["image"][0])
    reference = Reference(model)
    assert [tensors["image_grid_thw"].tolist()] == reference.inputs("", [WIDE])[
        "image_grid_thw"
    ].tolist()
    assert relative_error(tensors["image_embeds"], reference.embedding(WIDE)) < FLOAT32_PARITY


async def test_paddles_rows_never_go_inline_and_have_their_grid(stand_in, in_front, checkpoint):
    server = await stand_in(model := checkpoint("paddleocr_vl"), connector=True)
    with pytest.raises(errors.SetupError, match="cannot use --backend-transport inline"):
        await in_front(server, model=model, backend_transport="inline")
    await (await in_front(server, model=model)).client.generate("What?", [WIDE])
    tensors, _ = decode_item(server.generated[0]["features"]["kwargs_data"]["image"][0])
    (expected,) = Reference(model).inputs("", [WIDE])["image_grid_thw"].tolist()
    assert tensors["image_grid_thw"].tolist() == expected


async def test_gemmas_rows_go_through_the_connector_even_without_redis(
    stand_in, in_front, checkpoint
):
    model = checkpoint("gemma3")
    with pytest.raises(errors.MmstitchError, match="--ec-transfer-config"):
        await in_front(await stand_in(model), model=model)
    server = await stand_in(model, connector=True)
    await (await in_front(server, model=model)).client.generate("What?", [WIDE])
    (request,) = server.generated
    assert [place["length"] for place in request["features"]["mm_placeholders"]["image"]] == [16]
    (text,) = request["ec_transfer_params"]["mmstitch_enclosed"].values()
    rows = np.frombuffer(base64.b64decode(text), np.float32).reshape(16, -1)
    assert relative_error(rows, Reference(model).embedding(WIDE)) < FLOAT32_PARITY


@pytest.mark.parametrize("rows", [1, 2, 3, 3001])
async def test_a_body_comes_in_small_chunks_of_the_length_that_it_announces(rows):
    values = np.random.default_rng(rows).random((rows + 1, 257), np.float32)
    embedding = Embedding("", Size(1, 1), Dtype.FLOAT32, values.shape, "key", values.tobytes())
    items = [MultimodalItem(embedding, 0, 1, 0, {}), MultimodalItem(embedding, 5, rows, 1, {})]
    body = bodies.inline({"stop": ['"]}}}'], "features": None}, items, VllmInput())
    length, chunks = len(body), [chunk async for chunk in body]
    assert sum(map(len, chunks)) == length
    assert max(map(len, chunks)) < 2**20
    assert np.array_equal(list(placed_rows(json.loads(b"".join(chunks))).values()), values)


async def test_keys_and_salt_differ_by_image_and_by_namespace(stand_in, in_front):
    server = await stand_in()
    ours, theirs = await in_front(server), await in_front(server, namespace="a/b@c")
    for gateway, image in [(ours, WIDE), (ours, WIDE), (ours, png(90, 40, 1)), (theirs, WIDE)]:
        await gateway.post(user(image, "What?"))
    await ours.post(cache_salt="mine")
    first, again, other, foreign, _ = (
        r["features"]["mm_hashes"]["image"] for r in server.generated
    )
    assert first == again
    assert len({*first, *other, *foreign}) == 3 * len(first)
    salts = [request["cache_salt"] for request in server.generated]
    assert [salts.index(salt) for salt in salts] == [0, 0, 0, 3, 4]
    assert all(salt.isalnum() for salt in salts)


async def test_by_connector_no_embedding_comes_to_the_gateway(
    stand_in, in_front, redis_server, monkeypatch, tower
):
    monkeypatch.delattr(EncoderPeer, "get_embedding")
    server = await stand_in(connector=True)
    gateway = await in_front(server, redis=redis_server)

    def only_if_stored(request):
        references = request["ec_transfer_params"]["mmstitch"]
        assert list(references) == request["features"]["mm_hashes"]["image"]
        return [str(all(redis_server.client.exists(r["key"]) for r in references.values()))]

    server.answer = only_if_stored
    for expected in ("miss", "redis", "memory"):
        reply = joined(await gateway.post())
        assert reply["choices"][0]["message"]["content"] == "True"
        assert reply["mmstitch"]["images"][0]["cache"] == expected
        if expected == "redis":
            redis_server.client.flushall()
    assert tower.pieces == reply["mmstitch"]["images"][0]["pieces"]


@pytest.mark.parametrize("protocols", [[1], [1, 2]])
async def test_only_a_connector_that_can_fetch_directly_is_sent_to_the_encoder(
    stand_in, in_front, redis_server, reference, protocols
):
    server = await stand_in(connector=True)
    server.protocols = protocols
    gateway = await in_front(server, redis=redis_server, connector_port=free_ports())
    assert (await gateway.post()).status_code == 200
    parameters = server.generated[0]["ec_transfer_params"]
    if protocols == [1]:
        assert list(parameters) == ["mmstitch"]
        return
    ((key, offer),) = parameters["mmstitch_direct"].items()
    expected = reference.embedding(WIDE)
    rows, source = np.zeros(expected.shape, np.float32), direct.DirectSource(**offer)
    assert await asyncio.to_thread(direct.fetch, source, key, rows.data.cast("B"), 60, 60)
    assert relative_error(rows, expected) < FLOAT32_PARITY


@STREAM
async def test_a_call_that_the_connector_fails_is_repeated_inline(
    stand_in, in_front, redis_server, stream
):
    server = await stand_in(connector=True)
    server.answer = lambda r: [error(500, "Internal") if "ec_transfer_params" in r else "Inline"]
    reply = joined(await (await in_front(server, redis=redis_server)).post(stream=stream))
    assert reply["choices"][0]["message"]["content"] == "Inline"
    assert reply["mmstitch"]["images"][0]["cache"] == "miss"
    first, second = (request["features"]["mm_hashes"] for request in server.generated)
    assert first == second


async def test_while_redis_is_down_requests_go_inline(stand_in, in_front, redis_server):
    server = await stand_in(connector=True)
    gateway = await in_front(server, redis=redis_server)
    redis_server.process.stop()
    assert (await gateway.post()).status_code == 200
    (request,) = server.generated
    assert placed_rows(request)


async def test_a_conversation_stays_on_one_server_until_that_is_down(stand_in, in_front):
    servers = [await stand_in() for _ in range(3)]
    gateway = await in_front(*servers)

    async def server_of(*messages, **fields):
        before = [len(server.generated) for server in servers]
        assert (await gateway.post(*messages, **fields)).status_code == 200
        return next(s for s, n in zip(servers, before, strict=True) if len(s.generated) > n)

    system, answer = {"role": "system", "content": "Hi."}, {"role": "assistant", "content": "No."}
    chats = [[system, user(png(9, 9, seed), "What?")] for seed in range(16)]
    homes = [await server_of(*chat) for chat in chats]
    assert len(set(homes)) > 1
    assert [await server_of(*chat, answer, user(TALL)) for chat in chats] == homes
    assert len({await server_of(*chat, prompt_cache_key="one") for chat in chats}) == 1

    await homes[0].stop()
    for chat, home in zip(chats, homes, strict=True):
        assert (await server_of(*chat) is home) == (home is not homes[0])


async def test_an_adapter_goes_to_a_server_that_has_it(stand_in, in_front, tiny):
    plain, tuned = await stand_in(), await stand_in(adapters=["tuned"])
    gateway = await in_front(plain, tuned)
    for text in "abcdef":
        assert joined(await gateway.post(user(text), model="tuned"))["model"] == "tuned"
    assert (await gateway.post(model=str(tiny))).status_code == 200
    models = sorted(request["model"] for request in plain.generated + tuned.generated)
    assert models == ["served", *["tuned"] * 6]
    assert (await gateway.post(model="tunned")).json()["error"]["code"] == "unknown_model"
    assert (await gateway.http.get("/v1/models/tunned")).status_code == 404
    assert (await gateway.http.get("/v1/models/tuned")).json()["id"] == "tuned"


async def test_the_clients_fields_reach_render_and_its_text_does_not(stand_in, in_front, reference):
    server = await stand_in()
    gateway = await in_front(server)
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    fields = {"n": 2, "top_k": 3, "tools": tools, "tool_choice": "none", "new_in_vllm": [1]}
    assert (await gateway.post(user("A secret"), **fields)).status_code == 200
    assert server.rendered[0].items() >= fields.items()
    assert "secret" not in json.dumps(server.rendered)
    shown = {"name": "f", "description": None, "parameters": None, "strict": True}
    chat = Chat([Message("user", ["A secret"])], [{"type": "function", "function": shown}])
    assert server.generated[0]["token_ids"] == reference.token_ids(chat)

    await gateway.client.generate("Hi", sampling=Sampling(seed=0, stop=["x"]))
    assert server.rendered[1].items() >= {"seed": 0, "stop": ["x"]}.items()
    assert "temperature" not in server.rendered[1]

    for name in ("ec_transfer_params", "chat_template", "mm_processor_kwargs", "echo"):
        assert (await gateway.post(**{name: {"a": 1}})).json()["error"]["param"] == name


async def test_a_server_that_parses_as_it_generates_is_asked_to(stand_in, in_front):
    server, message = await stand_in(), {"role": "assistant", "tool_calls": [{"id": "1"}]}
    server.parse_context = {"tool_choice": "auto"}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    server.answer = lambda _: [{"choices": [choice | {"token_ids": [5]}]}]
    reply = joined(await (await in_front(server)).post())
    assert reply["choices"] == [choice | {"logprobs": None, "stop_reason": None}]
    wanted = {"output_mode": "derender", "parse_context": server.parse_context}
    assert server.generated[0].items() >= wanted.items()


@STREAM
@pytest.mark.parametrize(
    ("ids", "stop", "content", "reason"),
    [
        ([97, 0, 98, 9, 1], None, "ab", "tool_calls"),  # 0 and 1 are special, and 1 ends the turn
        ([97, 98, 99, 100, 101], "cd", "ab", "stop"),
        ([1], None, "", "stop"),
    ],
)
async def test_an_older_servers_derender_is_made_to_agree_with_its_chat_route(
    stand_in, in_front, stream, ids, stop, content, reason
):
    def output(tokens, is_last):
        ending = {
            "finish_reason": "stop" if is_last else None,
            "stop_reason": (is_last and stop) or None,
        }
        return {"choices": [{"index": 0, "token_ids": tokens, "logprobs": None, **ending}]}

    server = await stand_in()
    steps = [output([token], token is ids[-1]) for token in ids] if stream else [output(ids, True)]
    server.answer = lambda _: steps
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = joined(await (await in_front(server)).post(stream=stream, tools=tools, stop=stop))
    answer = said(reply["choices"][0])
    assert (answer["content"], answer["finish_reason"]) == (content, reason)
    assert answer["calls"] == [{"name": "f"}] * (9 in ids)


async def test_embeddings_are_let_go_once_they_are_sent(stand_in, in_front, reference):
    server, answered = await stand_in(), asyncio.Event()
    server.answer = lambda _: [answered, "Late"]
    gateway = await in_front(server, max_embedding_bytes=reference.embedding(WIDE).nbytes)
    waiting = asyncio.create_task(gateway.post())
    await eventually(lambda: server.generated)
    await gateway.client.prepare("What?", [WIDE])
    answered.set()
    assert (await waiting).status_code == 200


async def test_a_dead_engine_is_passed_over_but_a_request_gets_to_end_only_two(stand_in, in_front):
    servers = [await stand_in() for _ in range(3)]
    gateway = await in_front(*servers)
    for server in servers:
        server.answer = lambda _: [error(500, "EngineCore encountered an issue.")]
    assert (await gateway.post()).status_code == 503
    assert sorted(len(server.generated) for server in servers) == [0, 1, 1]


@STREAM
@pytest.mark.parametrize(("breaks", "status"), [(1, 200), (2, 503)])
async def test_a_request_whose_connection_breaks_is_sent_once_more_to_the_only_server(
    stand_in, in_front, stream, breaks, status
):
    server, cuts = await stand_in(), []

    async def cut_an_upload_of_rows(count):
        if count > 30_000 and len(cuts) < breaks:
            cuts.append(count)
            raise ConnectionError

    async with relay(server.port, cut_an_upload_of_rows) as port:
        server.url = f"http://127.0.0.1:{port}"
        gateway = await in_front(server)
        response = await gateway.post(user(WIDE, TALL, "What?"), stream=stream)
    assert (response.status_code, len(cuts)) == (status, breaks)


async def test_a_server_that_breaks_twice_does_not_hide_that_the_other_is_busy(stand_in, in_front):
    broken, busy = await stand_in(), await stand_in()
    busy.answer = lambda _: [error(429, "it is full")]

    async def cut_an_upload_of_rows(count):
        if count > 30_000:
            raise ConnectionError

    async with relay(broken.port, cut_an_upload_of_rows) as port:
        broken.url = f"http://127.0.0.1:{port}"
        gateway = await in_front(broken, busy)
        keys = map(str, range(24))  # so that some go first to the one that breaks
        replies = [await gateway.post(user(WIDE, TALL), prompt_cache_key=key) for key in keys]
    assert 429 in [reply.status_code for reply in replies]


@STREAM
async def test_vllms_errors_keep_their_meaning(stand_in, in_front, stream):
    server = await stand_in()
    gateway = await in_front(server)
    for theirs, ours in [(400, 400), (401, 502), (429, 429), (500, 502), (503, 503)]:
        server.answer = lambda _, theirs=theirs: [error(theirs, "the cause", "top_k")]
        response = await gateway.post(stream=stream)
        assert response.status_code == ours
        assert ("api-key" if theirs == 401 else "the cause") in response.json()["error"]["message"]
        assert response.json()["error"]["param"] == ("top_k" if theirs == 400 else None)


async def test_a_failure_in_mid_answer_is_an_event_and_is_not_repeated(stand_in, in_front):
    server = await stand_in()
    server.answer = lambda _: ["a\u2028b\x85\n", error(500, "the cause")]
    gateway = await in_front(server)
    events = (await gateway.post(stream=True)).content.split(b"\n\n")
    _, text, failure = (json.loads(event[6:]) for event in events[:3])
    assert text["choices"][0]["delta"] == {"content": "a\u2028b\x85\n"}
    assert failure["error"]["code"] == "backend_failed"
    assert len(server.generated) == 1
    with pytest.raises(errors.BackendError, match="the cause"):
        await gateway.client.generate("Hi")


async def test_a_client_that_leaves_ends_vllms_request(stand_in, in_front):
    server, ended = await stand_in(), asyncio.Event()
    server.answer = lambda _: ["An", ended]
    gateway = await in_front(server)
    body = {"messages": [user("Hi")], "stream": True}
    async with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        await anext(response.aiter_bytes())
    await eventually(ended.is_set)
    assert server.abandoned == 1


async def test_a_server_may_extend_the_checkpoints_context(stand_in, in_front):
    gateway = await in_front(await stand_in(context=10**6))
    assert (await gateway.post(user("word " * 5000))).status_code == 200


async def test_the_servers_context_is_checked_before_any_encode(stand_in, in_front, tower):
    gateway = await in_front(await stand_in(context=50))
    assert "context of 50" in (await gateway.post()).json()["error"]["message"]
    assert tower.pieces == 0


async def test_a_wrong_server_ends_the_start_and_an_absent_one_is_waited_for(
    stand_in, in_front, services, tiny
):
    with pytest.raises(errors.SetupError, match=r"serves 'served', not .*--backend-model"):
        await in_front(await stand_in("another/model"))
    with pytest.raises(errors.SetupError, match="--ec-transfer-config"):
        await in_front(await stand_in(), backend_transport="connector")
    await in_front(await stand_in("/models/copy"), backend_model="served")

    late = StandIn(tiny)
    gateway = await in_front(late, ready=False)
    response = await gateway.post()
    assert (response.status_code, await gateway.is_ready()) == (503, False)
    await services.enter_async_context(late.running())
    await eventually(gateway.is_ready)


@pytest.mark.parametrize("typed", ["http://h:1", "http://h:1/", " HTTP://h:1/v1/ ,"])
def test_a_url_may_be_typed_as_for_an_openai_client(typed):
    assert BackendSettings(backend="vllm", backend_url=typed).backend_url == ["http://h:1"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "vllm"}, "--backend vllm needs it"),
        ({"backend_url": "http://h"}, "it needs --backend vllm"),
        ({"backend": "vllm", "backend_url": "h:8000"}, "starts with http"),
        ({"backend": "vllm", "backend_url": "http://me:key@h"}, "--backend-api-key"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        BackendSettings(**settings)


async def test_a_stream_that_ends_without_a_finish_reason_is_the_backends_failure(
    stand_in, in_front
):
    server = await stand_in()
    server.answer = lambda _: ["An", {"choices": []}]
    gateway = await in_front(server)
    with pytest.raises(errors.BackendError, match="without a finish reason"):
        await gateway.client.generate("Hi")
    assert b'"code":"backend_failed"' in (await gateway.post(stream=True)).content


@pytest.mark.parametrize(("version", "mode"), [("0.33.1", "text"), ("0.34.0", "derender")])
async def test_a_server_that_cannot_parse_a_stream_is_not_asked_to(
    stand_in, in_front, version, mode
):
    server = await stand_in()
    server.version, server.parse_context = version, {"tool_choice": "auto"}
    gateway = await in_front(server)
    for stream in (True, False):
        assert (await gateway.post(stream=stream)).status_code == 200
    assert [request["output_mode"] for request in server.generated] == [mode, "derender"]


async def test_the_header_that_picks_a_data_parallel_rank_is_passed_on(stand_in, in_front):
    server = await stand_in()
    gateway = await in_front(server)
    for rank in ("0", "3", "first"):
        gateway.http.headers["X-Data-Parallel-Rank"] = rank
        await gateway.post()
    assert [headers.get("x-data-parallel-rank") for headers in server.headers] == ["0", "3", None]


async def test_a_streams_connection_is_not_used_again(stand_in, in_front):
    """A gateway that has fallen behind cannot tell how long vLLM has seen it as idle."""
    server = await stand_in()
    gateway = await in_front(server)
    for stream in (True, False):
        assert (await gateway.post(stream=stream)).status_code == 200
    assert [headers.get("connection") for headers in server.headers] == ["close", None]


async def test_an_answers_limit_is_cut_to_what_the_context_leaves(stand_in, in_front):
    server = await stand_in(context=500)
    gateway = await in_front(server)
    await gateway.post(max_tokens=10**6, max_completion_tokens=7)
    await gateway.client.generate("What?", [WIDE], Sampling(10**6))
    room = 500 - len(server.generated[0]["token_ids"])
    assert [request["max_tokens"] for request in server.rendered] == [room, room]
    assert server.rendered[0]["max_completion_tokens"] == 7


async def test_over_tls_the_certificate_must_have_the_name_in_the_url(
    services, in_front, tiny, tmp_path, monkeypatch
):
    tls, server = issue(tmp_path / "tls", "localhost"), StandIn(tiny)
    await services.enter_async_context(server.running(tls_cert=tls.cert, tls_key=tls.key))
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    server.url = f"https://localhost:{server.port}"
    assert (await (await in_front(server)).post(stream=True)).status_code == 200
    assert server.headers[0]["host"] == f"localhost:{server.port}"
    server.url = f"https://127.0.0.1:{server.port}"
    response = await (await in_front(server, ready=False)).post()
    assert (response.status_code, "certificate" in response.text) == (503, True)
