"""From a prompt and its images' sizes to token IDs and placements."""

from collections.abc import Sequence
from dataclasses import replace

from mmstitch.errors import InvalidRequestError, LimitExceededError
from mmstitch.media.intake import InspectedImage, image_label, naming
from mmstitch.models.model import Model
from mmstitch.settings import Limits
from mmstitch.types.layout import Layout
from mmstitch.types.prompt import Chat, Prompt, RawText, TokenIds
from mmstitch.types.results import PlacedImage, TokenizedPrompt
from mmstitch_tokenizer.escaping import Escaper, Stretch
from mmstitch_tokenizer.margins import Margins, MarginWriter
from mmstitch_tokenizer.placeholders import (
    NumberedTags,
    Placeholders,
    Slot,
    TokenPlaceholders,
    Unexpanded,
    find_image_token,
)
from mmstitch_tokenizer.spans import Span, build_span, expand
from mmstitch_tokenizer.template import ChatTemplate, find_template
from mmstitch_tokenizer.vocabulary import Vocabulary


class PromptTokenizer:
    """Safe to share between threads."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._family = family = model.family
        self._limits = limits
        self._vocabulary = vocabulary = Vocabulary(model.checkpoint)
        self._image_token = find_image_token(family.placeholder, vocabulary)
        tag, marker = family.placeholder.numbered_tag, family.placeholder.marker
        token = vocabulary.added_id(marker) if marker else self._image_token
        self._placeholders: Placeholders = (
            NumberedTags(vocabulary, *tag) if tag else TokenPlaceholders(vocabulary, token)
        )
        source = find_template(model.checkpoint) or family.fallback_template
        control = vocabulary.control_tokens(source or "")
        control.update(filter(vocabulary.has_added, family.control_tokens))
        escaper = Escaper(control, self._placeholders.pattern)
        self._margins = MarginWriter(vocabulary, token, control, escaper)
        self._template = None
        if source:
            self._template = ChatTemplate(
                source,
                vocabulary.named_tokens,
                escaper,
                self._placeholders.spell,
                family.part_separator,
            )
        # Building a span also shows that the vocabulary has the family's tokens.
        worst = model.info.worst_case
        layout = family.geometry.layout(worst.size)
        margins = [vocabulary.encode([Stretch(text)]) for text in Margins.of(layout)]
        count = sum(map(len, [self._span(layout).ids, *margins]))
        self.info = replace(model.info, worst_case=replace(worst, token_count=count))

    def tokenize(self, prompt: Prompt, images: Sequence[InspectedImage]) -> TokenizedPrompt:
        layouts = [self._layout(index, image) for index, image in enumerate(images)]
        unexpanded = self._find_slots(prompt, list(map(Margins.of, layouts)))
        if (marker := self._family.placeholder.marker) and self._image_token in unexpanded:
            raise InvalidRequestError(
                f"the prompt has an image that is expanded already; write only {marker} for each"
            )
        # An image may stand in a prompt many times, so a short request could expand without bound.
        slots = sum(isinstance(item, Slot) for item in unexpanded)
        if slots > self._limits.max_request_images:
            raise LimitExceededError(
                f"the prompt places {slots} images, over the limit of "
                f"{self._limits.max_request_images} (--max-request-images)"
            )
        ids, placements = expand(unexpanded, [self._span(layout) for layout in layouts])
        placed = tuple(
            PlacedImage(
                image.sha256,
                layout.size,
                layout.canvas,
                layout.grids,
                layout.embedding_count,
                tuple(places),
                image.has_more_frames,
            )
            for image, layout, places in zip(images, layouts, placements, strict=True)
        )
        return TokenizedPrompt(
            ids, placed, self._family.embedding_width, self._family.embedding_levels
        )

    def _layout(self, index: int, image: InspectedImage) -> Layout:
        with naming(image_label(index)):
            if image.size is None:
                raise InvalidRequestError("the tokenizer needs its bytes or its size")
            return self._family.geometry.layout(image.size)

    def _span(self, layout: Layout) -> Span:
        return build_span(layout, self._vocabulary, self._image_token)

    def _find_slots(self, prompt: Prompt, margins: Sequence[Margins]) -> Unexpanded:
        order: Sequence[int] = range(len(margins))
        match prompt:
            case TokenIds(ids):
                size = self._vocabulary.size
                if (bad := next((i for i in ids if not 0 <= i < size), None)) is not None:
                    raise InvalidRequestError(f"token ID {bad} is outside the vocabulary of {size}")
                return self._placeholders.in_ids(self._margins.in_ids(ids, margins), order)
            case RawText():
                text = [Stretch(prompt.text)]
            case Chat():
                if self._template is None:
                    raise InvalidRequestError(
                        "the model has no chat template; send text in its own format"
                    )
                order, text = _image_order(prompt, len(margins)), self._template.render(prompt)
        text = self._margins.in_text(text, [margins[image] for image in order])
        return self._placeholders.in_text(text, order)


def _image_order(chat: Chat, image_count: int) -> list[int]:
    order = chat.image_indices
    if stray := set(order).difference(range(image_count)):
        raise InvalidRequestError(
            f"a message names image index {min(stray)}, but the request has {image_count} image(s)"
        )
    if unused := set(range(image_count)).difference(order):
        raise InvalidRequestError(
            f"{image_label(min(unused))} (index {min(unused)}) is in no message"
        )
    return order
