"""The three services over real sockets, through the Python client."""

import asyncio
from contextlib import aclosing

import pytest

from mmstitch import AsyncClient, Image, Sampling, Size, TokenIds, errors
from mmstitch.runtime.inspector import Inspector
from tests.support.pictures import SAMPLES, as_file, picture, png, sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import eventually

WIDE, TALL = png(90, 40), png(30, 70)
SHORT = Sampling(max_tokens=12)


@pytest.fixture
async def client(tiny, services, tower):
    return (await services.gateway(tiny)).client


async def test_prepare_gives_the_references_ids_and_rows(client, reference):
    prepared = await client.prepare("Compare.", [WIDE, TALL])
    ids = prepared.prompt.token_ids
    assert ids == reference.token_ids("Compare.", [WIDE, TALL])
    for image, embedding in zip([WIDE, TALL], prepared.embeddings, strict=True):
        assert relative_error(embedding.numpy(), reference.embedding(image)) < FLOAT32_PARITY
    runs = [run for image in prepared.prompt.images for run in image.placements[0].runs]
    covered = [i for run in runs for i in range(run.offset, run.offset + run.length)]
    assert covered == [i for i, token in enumerate(ids) if token == 3]
    assert prepared.timings_ms.keys() == {"inspect", "tokenize", "encode"}


async def test_a_prompt_without_images_is_answered(client, reference):
    answer = await client.generate("Describe a house.", sampling=SHORT)
    assert (answer.token_ids, answer.text) == reference.greedy("Describe a house.", [], 12)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
async def test_a_cache_hit_decodes_no_pixels(tiny, services, redis_server, tower, decodes, format):
    image = as_file(picture(90, 40), format)

    async def ask(gateway):
        (report,) = (await gateway.client.generate("What?", [image], SHORT)).summary.images
        return report.cache, report.pieces_encoded, len(decodes), tower.pieces

    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    gateway = await services.gateway(tiny, encoders=[encoder.address])
    assert await ask(gateway) == ("miss", 7, 1, 7)
    assert await ask(gateway) == ("memory", 0, 1, 7)
    await encoder.stop()

    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    gateway = await services.gateway(tiny, encoders=[encoder.address])
    assert await ask(gateway) == ("redis", 0, 1, 7)


async def test_same_image_twice_in_one_request_is_encoded_once(client, reference, tower):
    answer = await client.generate("Same?", [WIDE, WIDE], SHORT)
    assert answer.token_ids == reference.greedy("Same?", [WIDE, WIDE], 12)[0]
    assert [report.pieces_encoded for report in answer.summary.images] == [7, 0]
    assert tower.pieces == 7


async def test_simultaneous_requests_run_the_tower_once(client, tower):
    results = await asyncio.gather(*(client.prepare("What?", [WIDE]) for _ in range(12)))
    assert sum(result.images[0].pieces_encoded for result in results) == tower.pieces == 7


async def test_a_hash_stands_for_a_cached_image(client):
    named = [Image(sha256=sha256(image)) for image in (WIDE, TALL)]
    with pytest.raises(errors.UnknownImageError) as unknown:
        await client.prepare("What?", named)
    assert unknown.value.hashes == (sha256(WIDE), sha256(TALL))
    uploaded = await client.prepare("What?", [WIDE, TALL])
    by_hash = await client.prepare("What?", named)
    assert (by_hash.prompt, by_hash.embeddings) == (uploaded.prompt, uploaded.embeddings)


async def test_all_64_unknown_hashes_fit_in_the_error(client):
    hashes = tuple(sha256(bytes([i])) for i in range(64))
    with pytest.raises(errors.UnknownImageError) as unknown:
        await client.prepare("What?", [Image(sha256=h) for h in hashes])
    assert unknown.value.hashes == hashes


async def test_a_hash_with_a_false_size_is_refused_even_if_the_row_count_fits(client):
    await client.prepare("What?", [WIDE])
    with pytest.raises(errors.InvalidImageError, match="displayed at 90x40, not 40x90"):
        await client.prepare("What?", [Image(sha256=sha256(WIDE), size=Size(40, 90))])


async def test_a_size_can_be_tokenized_but_not_encoded(client, reference):
    size = [Image(size=Size(90, 40))]
    assert (await client.tokenize("What?", size)).token_ids == reference.token_ids("What?", [WIDE])
    with pytest.raises(errors.InvalidRequestError, match="image 1: a size alone"):
        await client.prepare("What?", size)


async def test_a_file_that_breaks_in_the_encoder_is_a_client_error_that_names_it(client):
    with pytest.raises(errors.InvalidImageError, match="image 2: the PNG file is damaged"):
        await client.prepare("What?", [WIDE, TALL[:-1000]])
    assert (await client.prepare("What?", [TALL])).images[0].cache == "miss"


async def test_a_prompt_too_long_once_expanded_is_refused_before_any_encode(client, tower):
    length = len((await client.tokenize("What?", [WIDE] * 20)).token_ids)
    with pytest.raises(errors.ContextLengthError, match=f"{length} tokens .* 2048"):
        await client.generate("What?", [WIDE] * 20)
    assert tower.pieces == 0


async def test_generation_ends_with_the_context(client):
    summary = (await client.generate(TokenIds([20] * 2045), sampling=SHORT)).summary
    assert (summary.completion_tokens, summary.finish_reason) == (3, "length")


async def test_a_seed_repeats_an_answer_and_leaves_later_ones_free(client):
    async def sample(seed):
        sampling = Sampling(max_tokens=12, temperature=1, top_p=0.95, seed=seed)
        return (await client.generate("What?", sampling=sampling)).token_ids

    first, after_first, again, after_again = [await sample(seed) for seed in (7, None, 7, None)]
    assert first == again
    assert after_first != after_again


async def test_a_stop_string_ends_the_answer_before_itself(client, reference):
    _, whole = reference.greedy("What?", [WIDE], 12)
    stop = whole[4:7]
    answer = await client.generate("What?", [WIDE], Sampling(max_tokens=12, stop=[stop]))
    assert (answer.text, answer.summary.finish_reason) == (whole[: whole.index(stop)], "stop")


async def test_a_caller_that_leaves_frees_its_place(tiny, services):
    client = (await services.gateway(tiny, max_generations=1)).client
    async with aclosing(client.stream("What?", [WIDE])) as stream:
        await anext(stream)
        with pytest.raises(errors.OverloadedError, match="--max-generations"):
            await client.generate("What?", sampling=SHORT)

    async def answered():
        try:
            return await client.generate("What?", sampling=SHORT)
        except errors.OverloadedError:
            return None

    assert (await eventually(answered)).token_ids


async def test_a_deadline_reaches_the_encoder_and_drops_its_work(tiny, services, tower):
    encoder = await services.encoder(tiny, batch_tokens=64)
    gateway = await services.gateway(tiny, encoders=[encoder.address], backend="none")

    async def forgotten():
        try:
            await gateway.client.tokenize("What?", [Image(sha256=sha256(WIDE))])
        except errors.UnknownImageError:
            return True

    with tower.held():
        async with AsyncClient(gateway.address, timeout=1) as hurried:
            with pytest.raises(errors.DeadlineExceededError):
                await hurried.prepare("What?", [WIDE])
        await eventually(forgotten)
    await gateway.client.prepare("What?", [TALL])
    assert tower.pieces <= 1 + 7


async def test_without_a_backend_only_generate_is_refused(tiny, services):
    client = (await services.gateway(tiny, backend="none")).client
    assert (await client.prepare("What?", [WIDE])).embeddings
    with pytest.raises(errors.UnsupportedError, match="--backend none"):
        await client.generate("What?", [WIDE])


async def test_info_gives_the_worst_case(client, reference):
    worst = (await client.info()).model.worst_case
    with_image, without = (reference.token_ids("", i) for i in ([png(*worst.size)], []))
    assert worst.embedding_count == with_image.count(3)
    assert worst.token_count == len(with_image) - len(without)


async def test_a_huge_text_is_refused_before_it_is_tokenized(client):
    with pytest.raises(errors.LimitExceededError, match="--max-prompt-bytes"):
        await client.tokenize("word " * 300_000)


async def test_a_long_chat_uploads_each_image_once_and_again_after_its_eviction(
    client, monkeypatch
):
    uploaded, inspect_all = [], Inspector.inspect_all

    def watching(inspector, images, namespace):
        uploaded.extend(image.data for image in images if image.data)
        return inspect_all(inspector, images, namespace)

    monkeypatch.setattr(Inspector, "inspect_all", watching)
    images = [png(20, 9, seed) for seed in range(4)]
    for turn in range(1, 5):
        await client.generate("And now?", [*images[:turn], images[turn - 1]], SHORT)
    assert uploaded == images
    await client.evict([images[1]])
    await client.prepare("And now?", images)
    assert uploaded == [*images, images[1]]
    assert client.uploaded_bytes == sum(map(len, uploaded))


async def test_further_frames_are_reported_for_a_hash_too(client):
    animation = (SAMPLES / "gif_animated.gif").read_bytes()
    for _ in range(2):
        prepared = await client.prepare("", [animation, WIDE])
        for described in (prepared.images, prepared.prompt.images):
            assert [image.has_more_frames for image in described] == [True, False]
