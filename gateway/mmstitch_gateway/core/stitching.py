"""Stitching: matches the tokenizer's layout of each image with the encoder's embedding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from mmstitch.errors import IncompatibleError, InvalidImageError
from mmstitch.media.intake import image_label
from mmstitch.types.results import CacheResult, EmbeddingHeader, ImageReport, TokenizedPrompt

_E = TypeVar("_E", bound=EmbeddingHeader)


def stitch(prompt: TokenizedPrompt, by_hash: Mapping[str, _E]) -> tuple[_E, ...]:
    """The embedding of each of the prompt's images. Raises unless it has the shape laid out for it.

    An engine that is given the wrong number of rows crashes, or invents an answer.
    """
    embeddings = tuple(by_hash[image.sha256 or ""] for image in prompt.images)
    for index, (image, embedding) in enumerate(zip(prompt.images, embeddings, strict=True)):
        if embedding.image_size != image.size:
            raise InvalidImageError(
                f"{image_label(index)}: it is displayed at {embedding.image_size}, not {image.size}"
            )
        expected = (image.embedding_count, prompt.embedding_width)
        if embedding.shape != expected:
            raise IncompatibleError(
                f"{image_label(index)}: the tokenizer laid out {expected} rows and values a row, "
                f"but the encoder sent {embedding.shape}"
            )
    return embeddings


def reports_in_order(
    prompt: TokenizedPrompt, by_hash: Mapping[str, ImageReport]
) -> tuple[ImageReport, ...]:
    """A report for each image. One that was sent twice was encoded once, and is reported so."""
    reports = []
    seen = set()
    for image in prompt.images:
        report = by_hash[image.sha256 or ""]
        if image.sha256 in seen and report.cache is CacheResult.MISS:
            report = replace(report, cache=CacheResult.JOINED, pieces_encoded=0)
        seen.add(image.sha256)
        reports.append(report)
    return tuple(reports)
