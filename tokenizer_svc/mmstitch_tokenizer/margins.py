"""Puts the text that opens and closes a layout beside its placeholder, before either is tokenized.

Such text merges with its neighbours: Gemma 3 has one token for any run of newlines.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, repeat, takewhile
from typing import NamedTuple

from mmstitch.types.layout import Layout, Part, Text
from mmstitch_tokenizer.escaping import Escaper, Stretch
from mmstitch_tokenizer.vocabulary import Vocabulary


class Margins(NamedTuple):
    before: str = ""
    after: str = ""

    @classmethod
    def of(cls, layout: Layout) -> "Margins":
        def texts(parts: Sequence[Part]) -> list[str]:
            leading = takewhile(lambda part: isinstance(part, Text), parts)
            return [part.text for part in leading if isinstance(part, Text)]

        return cls("".join(texts(layout.parts)), "".join(texts(layout.parts[::-1])[::-1]))


class MarginWriter:
    """`margins` are in the prompt's order. Too many or too few are for the caller to report."""

    def __init__(
        self, vocabulary: Vocabulary, placeholder: int, control: Collection[str], escaper: Escaper
    ) -> None:
        self._vocabulary, self._escaper, self._placeholder = vocabulary, escaper, placeholder
        self._control = {placeholder, *map(vocabulary.added_id, control)}

    def in_text(self, stretches: Sequence[Stretch], margins: Sequence[Margins]) -> list[Stretch]:
        spelling, coming = str(self._vocabulary.spelling(self._placeholder)), _endless(margins)

        def write(text: str) -> str:
            first, *rest = text.split(spelling)
            return first + "".join(spelling.join(next(coming)) + tail for tail in rest)

        return [s if s.is_typed else Stretch(write(s.text)) for s in stretches]

    def in_ids(self, ids: Sequence[int], margins: Sequence[Margins]) -> list[int]:
        """The text from a placeholder to the nearest control token is decoded and cut anew."""
        coming = _endless(margins)
        written: list[int] = []
        start, pending = 0, ""
        for index, token in enumerate(ids):
            if token in self._control:
                before, after = next(coming) if token == self._placeholder else Margins()
                written += [*self._enclose(pending, ids[start:index], before), token]
                start, pending = index + 1, after
        return [*written, *self._enclose(pending, ids[start:], "")]

    def _enclose(self, left: str, ids: Sequence[int], right: str) -> Sequence[int]:
        if not (left or right):
            return ids
        # These IDs hold no control token, so one that their text spells must stay text.
        text = self._escaper.escape(self._vocabulary.decode(list(ids)))
        return self._vocabulary.encode(self._escaper.split(left + text + right))


def _endless(margins: Sequence[Margins]) -> Iterator[Margins]:
    return chain(margins, repeat(Margins()))
