"""Probes that show whether a vLLM server was started with what we need."""

from mmstitch.cache.references import REFERENCES_KEY
from mmstitch.errors import BackendError, IncompatibleError, InvalidRequestError
from mmstitch_gateway.backends.vllm.connection import GENERATE, RENDER, VllmConnection
from mmstitch_gateway.json_object import JsonObject

_OUT_OF_VOCABULARY_ID = 2**31 - 1


async def require_rendering(connection: VllmConnection, model: str) -> None:
    """Raises unless the render route takes our token IDs in place of its own."""
    request = {
        "model": model,
        "messages": [{"role": "user", "content": ""}],
        "kv_transfer_params": {"prompt_token_ids": [0]},
    }
    rendered = await connection.call(RENDER, request)
    if rendered.get("token_ids") != [0]:
        raise IncompatibleError(f"{connection.name} is older than vLLM 0.32")


async def require_multimodal_items(connection: VllmConnection, model: str) -> None:
    """Raises if the server takes text alone.

    A made-up item could crash the engine, so the probe has a token that every server refuses.
    The reason that it gives tells the two kinds apart.
    """
    features = {
        "mm_hashes": {"image": ["probe"]},
        "mm_placeholders": {"image": [{"offset": 0, "length": 1}]},
    }
    try:
        await _generate(connection, model, token_ids=[0, _OUT_OF_VOCABULARY_ID], features=features)
    except (InvalidRequestError, BackendError) as error:
        if "encoder cache" in str(error):
            raise IncompatibleError(
                f"{connection.name} takes text alone; start it with --enable-mm-embeds"
            ) from None


async def connector_protocols(connection: VllmConnection, model: str) -> tuple[int, ...]:
    """The protocol versions that the server's connector speaks. Without a connector, none."""
    # Two tokens, because a prompt of one crashes vLLM for Qwen3.5 on a CPU.
    reply = await _generate(
        connection, model, token_ids=[0, 0], ec_transfer_params={REFERENCES_KEY: {}}
    )
    transfer_params = reply.get("ec_transfer_params") or {}
    greeting = transfer_params.get(REFERENCES_KEY, {})
    return tuple(greeting.get("protocols", ()))


async def _generate(connection: VllmConnection, model: str, **fields: object) -> JsonObject:
    request = {"model": model, "sampling_params": {"max_tokens": 1}, **fields}
    return await connection.call(GENERATE, request)
