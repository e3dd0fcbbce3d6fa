"""Finds the images' places in a prompt, and tokenizes what lies between them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch_tokenizer.escaping import Stretch
from mmstitch_tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Slot:
    """Where an image goes, by its index in the request."""

    image: int


Unexpanded = list[int | Slot]


class TokenPlaceholders:
    """The placeholder is one token. Its nth occurrence is the nth image."""

    def __init__(self, vocabulary: Vocabulary, token_id: int) -> None:
        spelling = vocabulary.spelling(token_id)
        if spelling is None or vocabulary.encode([Stretch(spelling)]) != [token_id]:
            raise SetupError(
                f"config.json gives {token_id} as the image token, "
                "but tokenizer.json has no added token with that ID"
            )
        self._vocabulary, self._token_id, self._spelling = vocabulary, token_id, spelling
        self.pattern = re.escape(spelling)

    def spell(self, image: int) -> str:
        return self._spelling

    def in_text(self, stretches: Sequence[Stretch], images: Sequence[int]) -> Unexpanded:
        return self.in_ids(self._vocabulary.with_bos(self._vocabulary.encode(stretches)), images)

    def in_ids(self, ids: Sequence[int], images: Sequence[int]) -> Unexpanded:
        if (found := ids.count(self._token_id)) != len(images):
            raise InvalidRequestError(
                f"the prompt has {found} {self._spelling} placeholder(s) for {len(images)} image(s)"
            )
        slots = map(Slot, images)
        return [next(slots) if token == self._token_id else token for token in ids]
