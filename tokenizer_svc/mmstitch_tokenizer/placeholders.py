"""Finds the images' places in a prompt, and tokenizes what lies between them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.models.families.base import Placeholder
from mmstitch_tokenizer.escaping import TextSegment
from mmstitch_tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Slot:
    """Where an image goes, by its index in the request. Videos are numbered after the images."""

    image: int


Unexpanded = list[int | Slot]  # a prompt's token IDs, with a slot in place of each placeholder


class Placeholders(Protocol):
    """A family's way of marking where images go in a prompt.

    `images` lists the request's images, by index, in the order that the prompt shows them.
    """

    pattern: str  # a regular expression for the placeholder in text

    def spell(self, image: int) -> str:
        """The placeholder's text for the image with this index."""

    def in_text(self, segments: Sequence[TextSegment], images: Sequence[int]) -> Unexpanded:
        """Tokenize a text, and put slots in place of its placeholders."""

    def in_ids(self, ids: Sequence[int], images: Sequence[int]) -> Unexpanded:
        """Put slots in place of the placeholders among token IDs."""


def find_image_token(placeholder: Placeholder, vocabulary: Vocabulary) -> int:
    """The image token's ID: the config's, checked against the vocabulary, or the vocabulary's."""
    token_id = placeholder.token_id
    if token_id is None:
        return vocabulary.added_id(placeholder.spellings[0])
    known = {s: vocabulary.added_id(s) for s in placeholder.spellings if vocabulary.has_added(s)}
    if known and token_id not in known.values():
        problem = "has " + " and ".join(f"{spelling} at {i}" for spelling, i in known.items())
    elif vocabulary.spelling(token_id) is None:
        problem = "has no added token with that ID"
    else:
        return token_id
    raise SetupError(
        f"{vocabulary.config_file} gives {token_id} as the image token, "
        f"but the tokenizer {problem} (image_token_id or image_token_index)"
    )


class TokenPlaceholders:
    """The placeholder is one token. Its nth occurrence is the nth image."""

    def __init__(self, vocabulary: Vocabulary, token_id: int) -> None:
        self._vocabulary = vocabulary
        self._token_id = token_id
        self._spelling = str(vocabulary.spelling(token_id))
        self.pattern = re.escape(self._spelling)

    def spell(self, image: int) -> str:
        return self._spelling

    def in_text(self, segments: Sequence[TextSegment], images: Sequence[int]) -> Unexpanded:
        ids = self._vocabulary.encode(segments)
        return self.in_ids(self._vocabulary.with_bos(ids), images)

    def in_ids(self, ids: Sequence[int], images: Sequence[int]) -> Unexpanded:
        found = ids.count(self._token_id)
        if found != len(images):
            raise InvalidRequestError(
                f"the prompt has {found} {self._spelling} placeholder(s) for {len(images)} image(s)"
            )
        slots = map(Slot, images)
        return [next(slots) if token == self._token_id else token for token in ids]


class NumberedTags:
    """The placeholder is text that holds its image's number, so tags may repeat or be out of order.

    The text between tags is tokenized piece by piece, each as a prompt of its own, with its BOS.
    """

    def __init__(self, vocabulary: Vocabulary, before: str, after: str) -> None:
        self._vocabulary = vocabulary
        self._before = before
        self._after = after
        self.pattern = f"{re.escape(before)}[0-9]{{1,18}}{re.escape(after)}"
        self._tag = re.compile(f"{re.escape(before)}([0-9]{{1,18}}){re.escape(after)}")

    def spell(self, image: int) -> str:
        return f"{self._before}{image + 1}{self._after}"

    def in_text(self, segments: Sequence[TextSegment], images: Sequence[int]) -> Unexpanded:
        pieces: list[list[TextSegment]] = [[]]
        numbers: list[str] = []
        for segment in segments:
            if segment.is_escaped:
                pieces[-1].append(segment)
                continue
            first, *rest = self._tag.split(segment.text)  # text, number, text, number, ..., text
            pieces[-1].append(TextSegment(first))
            numbers += rest[0::2]
            pieces += [[TextSegment(text)] for text in rest[1::2]]
        slots = self._slots(numbers, images)
        head, *tails = map(self._vocabulary.encode, pieces)
        return self._join(self._vocabulary.with_bos(head), slots, tails)

    def in_ids(self, ids: Sequence[int], images: Sequence[int]) -> Unexpanded:
        """A tag's IDs depend on its neighbours, so the IDs around it are decoded and re-tokenized.

        Tokenizers cut at added tokens anyway, so no ID beyond the nearest of them can change.
        """
        vocabulary = self._vocabulary
        pieces: list[list[int]] = [[]]
        numbers: list[str] = []
        for is_text, group in groupby(ids, lambda token: vocabulary.spelling(token) is None):
            tokens = list(group)
            text = vocabulary.decode(tokens) if is_text else ""
            first, *rest = self._tag.split(text)
            pieces[-1] += vocabulary.encode_plain(first) if rest else tokens
            numbers += rest[0::2]
            pieces += map(vocabulary.encode_plain, rest[1::2])
        slots = self._slots(numbers, images)
        head, *tails = pieces
        return self._join(head, slots, tails)

    def _slots(self, numbers: Iterable[str], images: Sequence[int]) -> list[Slot]:
        slots = [Slot(int(number) - 1) for number in numbers]
        tagged = {slot.image for slot in slots}
        if tagged != set(images):
            listed = ", ".join(str(image + 1) for image in sorted(tagged)[:8])
            raise InvalidRequestError(
                f"the prompt has {len(tagged)} distinct {self._before}N{self._after} "
                f"placeholder(s) for {len(set(images))} image(s); N must take each value from 1 "
                f"to the number of images, and takes: {listed or 'none'}"
            )
        return slots

    def _join(self, head: list[int], slots: list[Slot], tails: list[list[int]]) -> Unexpanded:
        prompt: Unexpanded = list(head)
        for slot, tail in zip(slots, tails, strict=True):
            prompt += [slot, *self._vocabulary.with_bos(tail)]
        return prompt
