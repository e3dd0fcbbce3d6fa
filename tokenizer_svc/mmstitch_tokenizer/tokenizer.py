"""From a prompt and its images' sizes to token IDs and placements."""

from collections.abc import Sequence
from dataclasses import replace

from mmstitch.errors import InvalidRequestError, LimitExceededError
from mmstitch.media.intake import InspectedImage, image_label, prefix_errors
from mmstitch.models.model import Model
from mmstitch.models.variants import ImageOptions, Variant
from mmstitch.settings import Limits, TextSettings
from mmstitch.types.layout import Layout
from mmstitch.types.prompt import Chat, Prompt, RawText, TokenIds
from mmstitch.types.results import PlacedImage, TokenizedPrompt
from mmstitch_tokenizer.allowed_tokens import check_allowed_tokens
from mmstitch_tokenizer.escaping import Escaper, TextSegment
from mmstitch_tokenizer.placeholders import (
    NumberedTags,
    Placeholders,
    Slot,
    TokenPlaceholders,
    Unexpanded,
    find_image_token,
)
from mmstitch_tokenizer.spans import Span, build_span, expand
from mmstitch_tokenizer.surroundings import SurroundingText, SurroundingTextWriter
from mmstitch_tokenizer.template import ChatTemplate, find_template
from mmstitch_tokenizer.vocabulary import Vocabulary


class PromptTokenizer:
    """Tokenizes prompts for one model, and expands their image placeholders. Thread-safe."""

    def __init__(self, model: Model, limits: Limits, text: TextSettings) -> None:
        family = model.family
        vocabulary = Vocabulary(model.checkpoint, text.tokenizer_mode)
        self._family = family
        self._variants = model.variants
        self.vocabulary = vocabulary
        self._limits = limits

        # The image token fills an expanded image. It is also the placeholder, unless the family
        # has a separate marker token, or numbered tags.
        self._image_token = find_image_token(family.placeholder, vocabulary)
        marker = family.placeholder.marker
        placeholder_token = vocabulary.added_id(marker) if marker else self._image_token
        self._placeholders: Placeholders
        if tag := family.placeholder.numbered_tag:
            self._placeholders = NumberedTags(vocabulary, *tag)
        else:
            self._placeholders = TokenPlaceholders(vocabulary, placeholder_token)

        source = find_template(model.checkpoint) or family.fallback_template
        control_tokens = vocabulary.control_tokens(source or "")
        control_tokens.update(filter(vocabulary.has_added, family.control_tokens))
        escaper = Escaper(control_tokens, self._placeholders.pattern)
        self._surroundings = SurroundingTextWriter(
            vocabulary, placeholder_token, control_tokens, escaper
        )

        # Counting these also shows, at start-up, that the vocabulary has the family's tokens.
        worst = family.geometry.worst_layout()
        worst_case = replace(model.info.worst_case, token_count=self._token_count(worst))
        self.info = replace(model.info, worst_case=worst_case)

        self._template = None
        if source:
            allowed = text.allowed_control_tokens
            self._template = self._load_template(source, control_tokens.difference(allowed))
            if allowed:
                image_ids = {placeholder_token, *self._span(worst).ids}
                family_tokens = {*map(vocabulary.spelling, image_ids), *family.control_tokens}
                check_allowed_tokens(allowed, vocabulary, self._template, family_tokens)

    def _load_template(self, source: str, escaped_tokens: set[str]) -> ChatTemplate:
        return ChatTemplate(
            source,
            named_tokens=self.vocabulary.named_tokens,
            escaper=Escaper(escaped_tokens, self._placeholders.pattern),
            spell_placeholder=self._placeholders.spell,
            part_separator=self._family.part_separator,
        )

    def tokenize(
        self, prompt: Prompt, images: Sequence[InspectedImage], options: ImageOptions | None = None
    ) -> TokenizedPrompt:
        """The prompt's token IDs, and where each image's rows go. It needs only images' sizes."""
        variant = self._variants.of(options or {})
        layouts = [_layout(variant, index, image) for index, image in enumerate(images)]
        surroundings = [SurroundingText.of(layout) for layout in layouts]
        unexpanded = self._find_slots(prompt, surroundings)
        self._check_slots(unexpanded)
        spans = [self._span(layout) for layout in layouts]
        ids, placements = expand(unexpanded, spans)
        placed = tuple(
            PlacedImage(
                sha256=image.sha256,
                size=layout.size,
                canvas=layout.canvas,
                grids=layout.grids,
                embedding_count=layout.embedding_count,
                placements=tuple(places),
                has_more_frames=image.has_more_frames,
            )
            for image, layout, places in zip(images, layouts, placements, strict=True)
        )
        return TokenizedPrompt(
            token_ids=ids,
            images=placed,
            embedding_width=self._family.embedding_width,
            embedding_levels=self._family.embedding_levels,
        )

    def _check_slots(self, unexpanded: Unexpanded) -> None:
        marker = self._family.placeholder.marker
        if marker and self._image_token in unexpanded:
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

    def _token_count(self, layout: Layout) -> int:
        """How many tokens one image adds to a prompt, with the text around them."""
        count = len(self._span(layout).ids)
        for text in SurroundingText.of(layout):
            count += len(self.vocabulary.encode([TextSegment(text)]))
        return count

    def _span(self, layout: Layout) -> Span:
        return build_span(layout, self.vocabulary, self._image_token)

    def _find_slots(self, prompt: Prompt, surroundings: Sequence[SurroundingText]) -> Unexpanded:
        """Tokenize a prompt of any form, with a slot for each image and the text around it."""
        order: Sequence[int] = range(len(surroundings))
        match prompt:
            case TokenIds():
                self.vocabulary.check_ids(prompt.ids)
                ids = self._surroundings.in_ids(prompt.ids, surroundings)
                return self._placeholders.in_ids(ids, order)
            case RawText():
                text = [TextSegment(prompt.text)]
            case Chat():
                if self._template is None:
                    raise InvalidRequestError(
                        "the model has no chat template; send text in its own format"
                    )
                chat = self._template.adapt(prompt)
                order = _image_order(chat, len(surroundings))
                text = self._template.render(chat)
                if chat.add_special_tokens:
                    text = self.vocabulary.double_bos(text)
        text = self._surroundings.in_text(text, [surroundings[image] for image in order])
        return self._placeholders.in_text(text, order)


def _layout(variant: Variant, index: int, image: InspectedImage) -> Layout:
    with prefix_errors(image_label(index)):
        if image.size is None:
            raise InvalidRequestError("the tokenizer needs its bytes or its size")
        return variant.layout(image.size)


def _image_order(chat: Chat, image_count: int) -> list[int]:
    """The images' indices as the chat shows them. Each image must be in some message."""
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
