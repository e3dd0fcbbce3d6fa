"""Joins the tokenizer's layout with the encoder's embeddings, if they agree."""

from collections.abc import Mapping
from dataclasses import replace

from mmstitch.errors import IncompatibleError, InvalidImageError
from mmstitch.images.intake import image_label
from mmstitch.results import (
    CacheResult,
    Embedding,
    ImageReport,
    PreparedPrompt,
    Timings,
    TokenizedPrompt,
)


def stitch(
    prompt: TokenizedPrompt,
    encoded: Mapping[str, tuple[Embedding, ImageReport]],
    timings_ms: Timings,
) -> PreparedPrompt:
    """An engine that is given the wrong number of rows crashes, or invents an answer."""
    embeddings, reports, seen = [], [], set()
    for index, image in enumerate(prompt.images):
        embedding, report = encoded[image.sha256 or ""]
        if embedding.image_size != image.size:
            raise InvalidImageError(
                f"{image_label(index)}: it is displayed at {embedding.image_size}, not {image.size}"
            )
        if embedding.shape != (expected := (image.embedding_count, prompt.embedding_width)):
            raise IncompatibleError(
                f"{image_label(index)}: the tokenizer laid out {expected} rows and values a row, "
                f"but the encoder sent {embedding.shape}"
            )
        if image.sha256 in seen and report.cache is CacheResult.MISS:
            report = replace(report, cache=CacheResult.JOINED, pieces_encoded=0)
        seen.add(image.sha256)
        embeddings.append(embedding)
        reports.append(report)
    return PreparedPrompt(prompt, tuple(embeddings), tuple(reports), timings_ms)
