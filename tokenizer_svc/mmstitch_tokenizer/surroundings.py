"""Puts the text that opens and closes a layout beside its placeholder, before either is tokenized.

Such text merges with its neighbours: Gemma 3 has one token for any run of newlines.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from mmstitch.types.layout import Layout, Part, Text
from mmstitch.types.video import VideoLayout
from mmstitch_tokenizer.escaping import Escaper, TextSegment
from mmstitch_tokenizer.vocabulary import Vocabulary


class SurroundingText(NamedTuple):
    """The text that a layout puts before and after an image's tokens, such as newlines."""

    before: str = ""
    after: str = ""

    @classmethod
    def of(cls, layout: Layout | VideoLayout) -> "SurroundingText":
        before = _leading_texts(layout.parts)
        after = _leading_texts(layout.parts[::-1])
        return cls("".join(before), "".join(reversed(after)))


class SurroundingTextWriter:
    """Writes each image's surrounding text beside its placeholder, in text or in token IDs.

    `surroundings` are in the prompt's order. Too many or too few are for the caller to report.
    """

    def __init__(
        self, vocabulary: Vocabulary, placeholder: int, control: Collection[str], escaper: Escaper
    ) -> None:
        self._vocabulary = vocabulary
        self._escaper = escaper
        self._placeholder = placeholder
        self._control = {placeholder, *map(vocabulary.added_id, control)}

    def in_text(
        self, segments: Sequence[TextSegment], surroundings: Sequence[SurroundingText]
    ) -> list[TextSegment]:
        spelling = str(self._vocabulary.spelling(self._placeholder))
        remaining = _then_empty(surroundings)

        def write(text: str) -> str:
            first, *tails = text.split(spelling)
            pieces = [first]
            for tail in tails:
                before, after = next(remaining)
                pieces += [before, spelling, after, tail]
            return "".join(pieces)

        return [s if s.is_escaped else TextSegment(write(s.text)) for s in segments]

    def in_ids(self, ids: Sequence[int], surroundings: Sequence[SurroundingText]) -> list[int]:
        """The IDs from a placeholder to the nearest control token are decoded and re-tokenized."""
        remaining = _then_empty(surroundings)
        written: list[int] = []
        start = 0
        pending = ""  # the text after the previous placeholder
        for index, token in enumerate(ids):
            if token in self._control:
                before, after = next(remaining) if token == self._placeholder else SurroundingText()
                written += self._retokenize(pending, ids[start:index], before)
                written.append(token)
                start = index + 1
                pending = after
        written += self._retokenize(pending, ids[start:], "")
        return written

    def _retokenize(self, left: str, ids: Sequence[int], right: str) -> Sequence[int]:
        """The IDs of `left`, the text of `ids` and `right`, tokenized as one text."""
        if not (left or right):
            return ids
        # These IDs hold no control token, so one that their text spells must stay text.
        text = self._escaper.escape(self._vocabulary.decode(list(ids)))
        return self._vocabulary.encode(self._escaper.split(left + text + right))


def _leading_texts(parts: Sequence[Part]) -> list[str]:
    texts = []
    for part in parts:
        if not isinstance(part, Text):
            break
        texts.append(part.text)
    return texts


def _then_empty(surroundings: Sequence[SurroundingText]) -> Iterator[SurroundingText]:
    return chain(surroundings, repeat(SurroundingText()))
