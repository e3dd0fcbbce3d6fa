"""A request sets the family's image options, through the core, the tokenizer and the encoder."""

import pytest

from mmstitch import Chat, errors
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch_encoder import servicer as encoder_servicer
from mmstitch_gateway.core.request_files import RequestImage
from mmstitch_tokenizer import servicer as tokenizer_servicer
from tests.support.pictures import as_file, opened, png, sha256
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import as_caller, eventually, prepare

WIDE = png(90, 40)
SMALLER = {"size": {"longest_edge": 64}}
ALLOWING = {"backend": "none", "allow_request_image_options": True}


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("idefics3", {"size": {"longest_edge": 150}}),
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("mistral3", {"size": {"longest_edge": 40}}),
        ("qwen2_5_vl", {"min_pixels": 256, "max_pixels": 1000}),
        ("qwen3_vl", {"images_kwargs": {"size": {"shortest_edge": 256, "longest_edge": 1000}}}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
async def test_ids_and_rows_are_those_of_the_processor_with_the_same_kwargs(
    services, checkpoint, name, kwargs
):
    core = await services.core(checkpoint(name), **ALLOWING)
    reference = Reference(checkpoint(name))
    assert reference.token_ids("", [WIDE], **kwargs) != reference.token_ids("", [WIDE])
    for options in ({}, kwargs, {}):
        prepared = await prepare(core, [RequestImage(WIDE)], options)
        assert prepared.prompt.token_ids == reference.token_ids("", [WIDE], **options)
        expected = reference.embedding(WIDE, **options)
        assert relative_error(prepared.embeddings[0].numpy(), expected) < FLOAT32_PARITY


async def test_options_are_part_of_the_key_and_the_fleets_own_hit_the_ordinary_entry(
    services, tiny, redis_server
):
    encoder = await services.encoder(tiny, redis_url=redis_server.url, tile_ttl_seconds=0)
    core = await services.core(tiny, encoders=[encoder.address], **ALLOWING)
    whole, by_hash = RequestImage(WIDE), RequestImage(sha256=sha256(WIDE))

    async def source(image, options):
        return (await prepare(core, [image], options)).images[0].cache

    assert await source(whole, None) == "miss"
    assert await source(by_hash, {"longest_edge": 96, "do_image_splitting": None}) == "memory"
    with pytest.raises(errors.UnknownImageError):
        await source(by_hash, SMALLER)
    assert await source(whole, SMALLER) == "miss"
    assert await source(by_hash, {"longest_edge": "64", "do_image_splitting": True}) == "memory"
    # It has as many rows as SMALLER gives, from other pixels.
    assert await source(whole, {"longest_edge": 60}) == "miss"

    await eventually(lambda: redis_server.client.dbsize() == 3)
    with as_caller():
        assert (await core.cache.evict([sha256(WIDE)])).removed == (sha256(WIDE),)
    assert redis_server.client.dbsize() == 0
    assert await source(whole, SMALLER) == "miss"


async def test_all_options_share_one_set_of_tiles_which_leave_with_their_images(
    services, tiny, redis_server, reference
):
    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    core = await services.core(tiny, encoders=[encoder.address], **ALLOWING)
    # At these sizes neither is resized, and the second's two tiles are two of the first's three.
    whole = png(96, 32)
    part = as_file(opened(whole).crop((0, 0, 64, 32)))
    await prepare(core, [RequestImage(whole)])
    prepared = await prepare(core, [RequestImage(part)], SMALLER)
    assert (prepared.images[0].pieces, prepared.images[0].pieces_encoded) == (3, 1)
    expected = reference.embedding(part, **SMALLER)
    assert relative_error(prepared.embeddings[0].numpy(), expected) < FLOAT32_PARITY

    await eventually(lambda: redis_server.client.dbsize() == 2 + 5)
    with as_caller():
        await core.cache.evict([sha256(part)])
    assert redis_server.client.dbsize() == 1 + 2


async def test_bad_and_costly_options_are_refused_by_name_before_any_encode(
    services, tiny, checkpoint, tower
):
    core = await services.core(tiny, **ALLOWING)
    qwen = await services.core(checkpoint("qwen2_5_vl"), **ALLOWING)
    closed = await services.core(tiny, backend="none")
    for gateway, kwargs, cause in [
        (closed, SMALLER, "--allow-request-image-options"),
        (core, {"fps": 2}, "unknown image option 'fps'; this family has: longest_edge, do_"),
        (core, {"size": {"height": 2}}, "unknown image option 'size.height'"),
        (core, {"size": 64}, "unknown image option 'size'"),
        (core, {"longest_edge": [64]}, "longest_edge: .*integer"),
        (core, {"longest_edge": -2}, "longest_edge: .*greater than 0"),
        (core, {"do_image_splitting": "maybe"}, "do_image_splitting: .*boolean"),
        (core, SMALLER | {"longest_edge": 32}, "'longest_edge' is given two values"),
        (core, {"longest_edge": 4096}, r"image 1: .*longest_edge it has \d+ pieces, over .* 65"),
        (qwen, {"max_pixels": 100}, r"min_pixels \(256\) is over max_pixels \(100\)"),
        (qwen, {"min_pixels": 10**400, "max_pixels": 10**400}, "min_pixels: its value is too long"),
        (qwen, {"min_pixels": 10**19, "max_pixels": 10**19}, "patches in one piece, over the"),
    ]:
        with pytest.raises(errors.InvalidRequestError, match=cause):
            await prepare(gateway, [RequestImage(WIDE)], kwargs)
    assert tower.batches == []

    # A larger budget is refused only for an image that would use it.
    assert await prepare(qwen, [RequestImage(WIDE)], {"max_pixels": 10**9})
    with pytest.raises(errors.LimitExceededError, match="--image-options"):
        await prepare(qwen, [RequestImage(png(400, 400))], {"max_pixels": 10**9})


async def test_options_go_only_to_peers_that_declare_them(services, tiny, monkeypatch):
    monkeypatch.setattr(encoder_servicer, "IMAGE_OPTIONS", "a feature that we do not know")
    core = await services.core(tiny, **ALLOWING)
    with pytest.raises(errors.IncompatibleError, match=r"encoder at .* 'image_options'; upgrade"):
        await prepare(core, [RequestImage(WIDE)], SMALLER)
    assert await prepare(core, [RequestImage(WIDE)], {"longest_edge": 96})

    monkeypatch.setattr(tokenizer_servicer, "FEATURES", ())
    core = await services.core(tiny, **ALLOWING)
    with as_caller(), pytest.raises(errors.IncompatibleError, match=r"tokenizer at .*; upgrade"):
        await core.tokenize(Chat.question("", 1), [RequestImage(WIDE)], Stopwatch(), SMALLER)
