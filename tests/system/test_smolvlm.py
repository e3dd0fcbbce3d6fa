"""Real weights through real processes."""

import pytest

from mmstitch import Client, Sampling
from tests.support.pictures import SAMPLES, as_file, opened
from tests.support.processes import up
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error

pytestmark = pytest.mark.real_weights

QUESTION = "Describe this picture in one sentence."


def test_the_answer_is_the_models_own_cold_from_memory_and_from_redis(smolvlm, redis_server):
    # A strip, because four tiles and the whole view are the fewest that SmolVLM encodes.
    drawing = opened((SAMPLES / "twins" / "colour.png").read_bytes())
    image = as_file(drawing.resize((800, 190)))
    reference = Reference(smolvlm)
    expected_rows = reference.embedding(image)
    expected_answer = reference.greedy(QUESTION, [image], 24)

    def check(client, source):
        answer = client.generate(QUESTION, [image], Sampling(max_tokens=24))
        assert answer.summary.images[0].cache == source
        assert (answer.token_ids, answer.text) == expected_answer
        (embedding,) = client.prepare(QUESTION, [image]).embeddings
        assert relative_error(embedding.numpy(), expected_rows) < FLOAT32_PARITY

    for sources in (["miss", "memory"], ["redis"]):
        with up(smolvlm, "--redis-url", redis_server.url) as stack, Client(stack.gateway) as client:
            for source in sources:
                check(client, source)
