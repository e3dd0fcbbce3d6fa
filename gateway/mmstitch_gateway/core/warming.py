"""Warms a batch of images, each of which succeeds or fails alone."""

from collections.abc import Sequence
from dataclasses import replace

from mmstitch.media.intake import check_claimed_hash, require_hash
from mmstitch.runtime.batches import result_or_error, results_or_errors
from mmstitch.runtime.inspector import Inspector
from mmstitch.settings import Limits
from mmstitch.types.prompt import Image
from mmstitch.types.results import ImageReport, WarmResult
from mmstitch_gateway.core.fleet_cache import FleetCache


async def warm_batch(
    images: Sequence[Image],
    allow_eviction: bool,
    *,
    inspector: Inspector,
    cache: FleetCache,
    limits: Limits,
) -> list[WarmResult]:
    """A result for each image. The gateway only hashes the files: the encoders read the headers."""

    async def with_hash(image: Image) -> Image:
        if image.data is None:
            inspected = await inspector.inspect(image, cache.namespace)
            return Image(sha256=require_hash(inspected))
        sha256 = await inspector.hash_file(image.data, cache.namespace)
        check_claimed_hash(image, sha256)
        return replace(image, sha256=sha256)

    async def warm_alone(image: Image) -> ImageReport:
        """With failover, and for an encoder that takes no batches."""
        inspected = await inspector.inspect(image, cache.namespace, is_live=False)
        return await cache.warm(
            require_hash(inspected), inspected.data, allow_eviction, size=inspected.size
        )

    hashed = [await result_or_error(with_hash(image)) for image in images]
    sound = [image for image in hashed if isinstance(image, Image)]
    together = await cache.warm_batch(sound, allow_eviction, limits)
    left = [image for image, result in zip(sound, together, strict=True) if result is None]
    alone = iter(await results_or_errors(warm_alone, left))
    results = (result or next(alone) for result in together)
    return [next(results) if isinstance(image, Image) else image for image in hashed]
