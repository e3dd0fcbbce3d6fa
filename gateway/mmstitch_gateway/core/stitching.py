"""Stitching: matches the tokenizer's layout of each image with the encoder's embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from mmstitch.errors import IncompatibleError, InvalidImageError
from mmstitch.media.intake import media_labels
from mmstitch.types.results import (
    CacheResult,
    CacheTier,
    EmbeddingHeader,
    ImageReport,
    PlacedImage,
    TokenizedPrompt,
)

_E = TypeVar("_E", bound=EmbeddingHeader)


def stitch(prompt: TokenizedPrompt, by_hash: Mapping[str, _E]) -> tuple[_E, ...]:
    """The embedding of each of `prompt.media`. Raises unless it has the shape laid out for it.

    An engine that is given the wrong number of rows crashes, or invents an answer.
    """
    embeddings = tuple(by_hash[image.sha256 or ""] for image in prompt.media)
    labels = media_labels(len(prompt.images), len(prompt.videos))
    for label, image, embedding in zip(labels, prompt.media, embeddings, strict=True):
        if embedding.image_size != image.size:
            raise InvalidImageError(
                f"{label}: it is displayed at {embedding.image_size}, not {image.size}"
            )
        expected = (image.embedding_count, prompt.embedding_width)
        if embedding.shape != expected:
            raise IncompatibleError(
                f"{label}: the tokenizer laid out {expected} rows and values a row, "
                f"but the encoder sent {embedding.shape}"
            )
    return embeddings


def reports_in_order(
    images: Sequence[PlacedImage], by_hash: Mapping[str, ImageReport]
) -> tuple[ImageReport, ...]:
    """A report for each file. One that was sent twice was encoded once, and is reported so."""
    reports = []
    seen = set()
    for image in images:
        report = by_hash[image.sha256 or ""]
        if image.sha256 in seen and report.cache is CacheResult.MISS:
            report = replace(
                report, cache=CacheResult.JOINED, tier=CacheTier.JOINED, pieces_encoded=0
            )
        seen.add(image.sha256)
        reports.append(report)
    return tuple(reports)
