"""What holds on every API: keys, errors, harmless and forbidden fields, uuids and image options."""

import asyncio
import random

import pytest

from tests.support.api_replies import named_events
from tests.support.api_requests import (
    AGENTS_MESSAGES,
    AGENTS_RESPONSES,
    WIDE,
    input_image,
    text,
    turn,
)
from tests.support.message_shapes import with_harmless_keys
from tests.support.pictures import data_url, png
from tests.support.services import eventually
from tests.support.stand_in import StandIn

HI = [{"role": "user", "content": "Hi"}]
GENERATING = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
}
ROUTES = GENERATING | {
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [20]},
}
in_module_loop = pytest.mark.asyncio(loop_scope="module")


def error_type(route, response):
    """The type of an error that has the shape of its route's API."""
    body = response.json()
    assert body.keys() == ({"type", "error"} if route.startswith("/v1/messages") else {"error"})
    return body["error"]["type"]


async def test_keys_tenants_overload_and_the_drain_hold_on_each_api(services, tiny):
    server = await services.enter_async_context(StandIn(tiny).running())
    limits = {"max_open_requests": 1, "drain_seconds": 0.1}
    gateway = await services.gateway(
        tiny, backend="vllm", backend_url=[server.url], api_keys="a:key,b:other", **limits
    )

    def post(route, headers, **fields):
        return gateway.http.post(route, json=ROUTES.get(route, {}) | fields, headers=headers)

    key = {"x-api-key": "key"}
    for route in ROUTES:
        for headers in (key, {"Authorization": "Bearer key"}, key | {"Authorization": "Bearer a"}):
            assert (await post(route, headers)).status_code == 200
    for route in [*ROUTES, "/v1/responses/1/cancel", "/nowhere"]:
        for headers in ({}, {"x-api-key": "wrong"}):
            refused = await post(route, headers)
            expected = "authentication_error" if "messages" in route else "invalid_request_error"
            assert (refused.status_code, error_type(route, refused)) == (401, expected)

    for route in GENERATING:  # tenants share no prefix cache, even with one salt
        for tenant in ("key", "other"):
            await post(route, {"x-api-key": tenant}, cache_salt="same")
        assert len({request["cache_salt"] for request in server.generated[-2:]}) == 2

    server.generated.clear()
    server.answer = lambda _: ["An", asyncio.Event()]
    endless = asyncio.create_task(post("/v1/messages", key, stream=True))
    await eventually(lambda: server.generated)
    for route in ROUTES:
        refused = await post(route, key)
        assert (refused.status_code, error_type(route, refused)) == (429, "rate_limit_error")
    await gateway.stop()
    *_, last = named_events(await endless)
    assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")


@in_module_loop
@pytest.mark.parametrize(
    "route",
    [
        "/inference/v1/generate",
        "/v1/chat/completions/render",
        "/v1/completions/render",
        "/v1/messages/render",
        "/v1/load_lora_adapter",
        "/reset_prefix_cache",
    ],
)
async def test_vllms_internal_routes_are_not_served(before_vllm, route):
    response = await before_vllm.http.post(route, json={})
    expected = "not_found_error" if "messages" in route else "invalid_request_error"
    assert (response.status_code, error_type(route, response)) == (404, expected)


@in_module_loop
@pytest.mark.parametrize("route", GENERATING)
async def test_embeddings_and_transfer_parameters_never_reach_vllm(before_vllm, route):
    before = len(before_vllm.server.rendered)
    for name, fields in {
        "prompt_embeds": {"prompt_embeds": "AAAA"},
        "kv_transfer_params": {"kv_transfer_params": {"prompt_token_ids": [1]}},
        "ec_transfer_params": {"ec_transfer_params": {}},
        "vllm_xargs.ec_transfer_params": {"vllm_xargs": {"ec_transfer_params": "a"}},
    }.items():
        response = await before_vllm.http.post(route, json=GENERATING[route] | fields)
        assert response.status_code == 400
        assert response.json()["error"]["message"] == f"{name}: not supported"
    assert len(before_vllm.server.rendered) == before


@in_module_loop
@pytest.mark.parametrize("route", GENERATING)
async def test_a_routers_headers_count_as_they_do_in_vllm(before_vllm, route):
    headers = {"X-Vllm-Priority": "-3", "X-Session-ID": "a", "X-Data-Parallel-Rank": "1"}
    await before_vllm.http.post(route, json=GENERATING[route] | {"priority": 1}, headers=headers)
    rendered = before_vllm.server.rendered[-1]
    assert (rendered["priority"], rendered["session_id"]) == (-3, "a")
    assert before_vllm.server.headers[-1]["x-data-parallel-rank"] == "1"


@in_module_loop
async def test_a_chat_is_refused_only_if_it_would_have_to_be_truncated(before_vllm):
    route = "/v1/chat/completions"
    whole = await before_vllm.prompt_of(route, GENERATING[route])
    for limit in (-1, len(whole)):
        body = GENERATING[route] | {"truncate_prompt_tokens": limit}
        assert await before_vllm.prompt_of(route, body) == whole
    body = GENERATING[route] | {"truncate_prompt_tokens": len(whole) - 1}
    refused = await before_vllm.http.post(route, json=body)
    assert refused.json()["error"]["param"] == "truncate_prompt_tokens"


@in_module_loop
@pytest.mark.parametrize("route", ROUTES)
async def test_an_unknown_model_is_not_found(before_vllm, route):
    response = await before_vllm.http.post(route, json=ROUTES[route] | {"model": "nobody"})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "unknown_model")


@pytest.mark.parametrize("route", ROUTES)
def test_the_local_backend_ignores_what_vllm_ignores(local, route):
    ignored = {"litellm_trace_id": "1", "priority": 3, "cache_salt": "a", "metadata": {"a": "b"}}
    assert local.http.post(route, json=ROUTES[route] | ignored).status_code == 200


@in_module_loop
@pytest.mark.parametrize(
    ("route", "clean"),
    [
        ("/v1/messages", AGENTS_MESSAGES | {"max_tokens": 1, "tool_choice": {"type": "auto"}}),
        ("/v1/responses", AGENTS_RESPONSES | {"reasoning": {}, "text": {}}),
        ("/v1/completions", {"prompt": "Hi", "stream": True, "stream_options": {}}),
    ],
)
async def test_harmless_keys_at_any_level_change_nothing(before_vllm, route, clean):
    choose = random.Random(0)
    expected = await before_vllm.prompt_of(route, clean)
    for _ in range(10):
        assert await before_vllm.prompt_of(route, with_harmless_keys(clean, choose)) == expected


def with_image(route, part):
    content = [part, text("What?")]
    return {"input" if route == "/v1/responses" else "messages": [turn("user", *content)]}


async def prompt_on(gateway, route, body):
    if route == "/tokenize":
        return (await gateway.http.post(route, json=body)).json()["tokens"]
    return await gateway.prompt_of(route, body)


@in_module_loop
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/tokenize"])
async def test_image_options_shape_the_prompt_and_stay_here(before_vllm, local, reference, route):
    options = {"size": {"longest_edge": 64}}
    body = with_image(route, input_image(WIDE)) | {"mm_processor_kwargs": options}
    expected = reference.token_ids("What?", [WIDE], **options)
    assert await prompt_on(before_vllm, route, body) == expected
    assert expected != reference.token_ids("What?", [WIDE])
    assert not any("mm_processor_kwargs" in sent for sent in before_vllm.server.rendered)
    refused = local.http.post(route, json=body)
    assert (refused.status_code, "--allow-request-image-options" in refused.text) == (400, True)


@in_module_loop
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses"])
async def test_a_uuid_stands_for_the_image_that_last_came_with_it(before_vllm, reference, route):
    part = {"type": "image_url", "uuid": route}
    unknown = await before_vllm.http.post(route, json=with_image(route, part))
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (400, "unknown_image")
    for image in (png(90, 20), png(20, 60)):
        expected = reference.token_ids("What?", [image])
        for url in (data_url(image), None, {}, {"url": None}):
            body = with_image(route, part | {"image_url": url})
            assert await before_vllm.prompt_of(route, body) == expected


def spoiled(value, choose):
    """A request with one of its values, at any depth, replaced by one of another kind."""
    if not (isinstance(value, dict | list) and value) or choose.random() < 0.1:
        return choose.choice([None, True, -1, 1.5, "", "data:,", [], [[]], [{}], {}, {"type": []}])
    changed = value.copy()
    key = choose.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = spoiled(value[key], choose)
    return changed


@in_module_loop
@pytest.mark.parametrize(
    ("route", "clean"),
    [
        ("/v1/messages", AGENTS_MESSAGES | {"max_tokens": 1, "tool_choice": {"type": "auto"}}),
        ("/v1/responses", AGENTS_RESPONSES | {"tool_choice": {"type": "custom", "name": "patch"}}),
        ("/v1/completions", {"prompt": [[20], "Hi"], "echo": True, "n": 1, "stop": ["a"]}),
    ],
)
async def test_a_wrong_value_anywhere_is_no_internal_error(before_vllm, route, clean):
    choose = random.Random(0)
    statuses = set()
    for _ in range(40):
        body = spoiled(clean, choose)
        response = await before_vllm.http.post(route, json=body)
        assert response.status_code in (200, 400), body
        statuses.add(response.status_code)
    assert statuses == {200, 400}
