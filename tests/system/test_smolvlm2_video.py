"""SmolVLM2's real weights on a video, against transformers."""

import pytest

from mmstitch import CacheResult, Chat, Sampling, Video
from tests.support.clips import clip
from tests.support.pictures import sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import eventually
from tests.support.video_reference import VideoReference

pytestmark = [pytest.mark.real_weights, pytest.mark.real_sizes]

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "What happens in this video?"
TOKENS = 16


async def test_the_greedy_answer_is_that_of_transformers_cold_from_redis_and_by_hash(
    services, redis_server, decodes
):
    file = clip(90, size=(320, 180))
    reference = VideoReference(MODEL)
    expected, _ = reference.greedy(Chat.question(QUESTION, 0, 1), [file], TOKENS)

    async def ask(video):
        """Through a new fleet, which has only Redis in common with the earlier ones."""
        encoder = await services.encoder(MODEL, redis_url=redis_server.url)
        gateway = await services.gateway(MODEL, encoders=[encoder.address])
        sampling = Sampling(TOKENS, temperature=0)
        answer = await gateway.client.generate(QUESTION, sampling=sampling, videos=[video])
        assert answer.token_ids == expected
        return gateway.client, answer.summary.videos[0].cache

    client, source = await ask(file)
    assert source is CacheResult.MISS
    rows = (await client.prepare("", videos=[file])).embeddings[0].numpy()
    assert relative_error(rows, reference.embedding(file)) < FLOAT32_PARITY
    await eventually(lambda: redis_server.client.keys(f"*:{sha256(file)}"))
    for video in (file, Video(sha256=sha256(file))):
        _, source = await ask(video)
        assert source is CacheResult.REDIS
    assert len(decodes) == 1
