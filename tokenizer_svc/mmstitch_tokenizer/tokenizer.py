"""From a prompt, its images' sizes and its videos' plans to token IDs and placements."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from mmstitch.errors import InvalidRequestError, LimitExceededError, SetupError
from mmstitch.media.intake import InspectedImage, image_label, prefix_errors
from mmstitch.models.families.video import load_video_family
from mmstitch.models.families.video.base import VideoFamily
from mmstitch.models.mistral_layout import MistralCheckpoint
from mmstitch.models.model import Model
from mmstitch.models.variants import ImageOptions, Variant
from mmstitch.settings import Limits, TextSettings
from mmstitch.types.layout import Layout
from mmstitch.types.prompt import Chat, Prompt, RawText, TokenIds
from mmstitch.types.results import PlacedImage, Placement, TokenizedPrompt
from mmstitch.types.video import PlannedVideo, VideoLayout
from mmstitch_tokenizer.allowed_tokens import check_allowed_tokens
from mmstitch_tokenizer.developer_role import without_developer_role
from mmstitch_tokenizer.escaping import Escaper, TextSegment
from mmstitch_tokenizer.mistral_chat import MistralChat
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
from mmstitch_tokenizer.template import ChatTemplate, TemplateSource, find_template
from mmstitch_tokenizer.tool_results import in_call_order
from mmstitch_tokenizer.video_placeholders import VideoPlaceholders
from mmstitch_tokenizer.vocabulary import Vocabulary


class PromptTokenizer:
    """Tokenizes prompts for one model, and expands their placeholders. Thread-safe."""

    def __init__(self, model: Model, limits: Limits, text: TextSettings) -> None:
        family = model.family
        vocabulary = Vocabulary(model.checkpoint, text)
        vocabulary.require_named(family.named_tokens)
        self._checkpoint = model.checkpoint
        self._family = family
        self._variants = model.variants
        self.vocabulary = vocabulary
        self._limits = limits

        # The image token fills an expanded image. It is also the placeholder, unless the family
        # has a separate marker token, or numbered tags.
        self._image_token = find_image_token(family.placeholder, vocabulary)
        marker = family.placeholder.marker
        placeholder_token = vocabulary.added_id(marker) if marker else self._image_token
        self._placeholder_token = placeholder_token
        self._placeholders: Placeholders
        if tag := family.placeholder.numbered_tag:
            self._placeholders = NumberedTags(vocabulary, *tag)
        else:
            self._placeholders = TokenPlaceholders(vocabulary, placeholder_token)

        source = find_template(model.checkpoint) or _built_in(family.fallback_template)
        control_tokens = vocabulary.control_tokens(source.text if source else "")
        control_tokens.update(filter(vocabulary.has_added, family.control_tokens))
        escaper = Escaper(control_tokens, self._placeholders.pattern)
        self._surroundings = SurroundingTextWriter(
            vocabulary, placeholder_token, control_tokens, escaper
        )

        # Counting these also shows, at start-up, that the vocabulary has the family's tokens.
        worst = family.geometry.worst_layout()
        worst_case = replace(model.info.worst_case, token_count=self._token_count(worst))
        self.info = replace(model.info, worst_case=worst_case)

        allowed = text.allowed_control_tokens
        self._escaped_tokens = control_tokens.difference(allowed)
        self._template_source = source
        self._template = None
        self._mistral_chat = None
        if isinstance(model.checkpoint, MistralCheckpoint):
            if allowed:
                raise SetupError("--allowed-control-tokens: in Mistral's layout, none can pass")
            self._mistral_chat = MistralChat(model.checkpoint, self._image_token)
        elif source:
            self._template = self._load_template(source, self._placeholders.pattern)
            if allowed:
                image_ids = {placeholder_token, *self._span(worst).ids}
                family_tokens = {*map(vocabulary.spelling, image_ids), *family.control_tokens}
                check_allowed_tokens(allowed, vocabulary, self._template, family_tokens)

    def _load_template(self, source: TemplateSource, placeholder_pattern: str) -> ChatTemplate:
        return ChatTemplate(
            source,
            named_tokens=self.vocabulary.named_tokens,
            escaper=Escaper(self._escaped_tokens, placeholder_pattern),
            spell_placeholder=self._placeholders.spell,
            part_separator=self._family.part_separator,
        )

    # The video side is loaded on first use. It raises for a model that takes no video.

    @cached_property
    def _video_family(self) -> VideoFamily:
        return load_video_family(self._checkpoint, {})  # a plan has all that options decide

    @cached_property
    def _video_placeholders(self) -> VideoPlaceholders:
        spellings = self._video_family.placeholders
        return VideoPlaceholders(spellings, self.vocabulary, self._placeholder_token)

    @cached_property
    def _video_template(self) -> ChatTemplate | None:
        source = _built_in(self._video_family.chat_template) or self._template_source
        return self._load_template(source, self._video_placeholders.pattern) if source else None

    def tokenize(
        self,
        prompt: Prompt,
        images: Sequence[InspectedImage],
        options: ImageOptions | None = None,
        videos: Sequence[PlannedVideo] = (),
    ) -> TokenizedPrompt:
        """The prompt's token IDs, and where each image's and video's rows go. It needs no files."""
        variant = self._variants.of(options or {})
        image_layouts = [_layout(variant, index, image) for index, image in enumerate(images)]
        video_layouts = [self._video_family.geometry.layout(video.plan) for video in videos]
        surroundings = [SurroundingText.of(layout) for layout in image_layouts]
        surroundings += map(SurroundingText.of, video_layouts)
        unexpanded = self._find_slots(prompt, surroundings, len(images))
        self._check_slots(unexpanded)
        spans = [*map(self._span, image_layouts), *map(self._video_span, video_layouts)]
        ids, placements = expand(unexpanded, spans)
        return TokenizedPrompt(
            token_ids=ids,
            images=tuple(map(_placed_image, images, image_layouts, placements)),
            videos=tuple(map(_placed_video, videos, video_layouts, placements[len(images) :])),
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

    def _video_span(self, layout: VideoLayout) -> Span:
        row_token = self.vocabulary.added_id(self._video_family.row_token)
        return build_span(layout, self.vocabulary, row_token)

    def _find_slots(
        self, prompt: Prompt, surroundings: Sequence[SurroundingText], image_count: int
    ) -> Unexpanded:
        """Tokenize a prompt of any form, with slots and their surrounding text for placeholders."""
        # Both list slots in the prompt's order. The videos' are merged into `order` below.
        order: Sequence[int] = range(image_count)
        videos: Sequence[int] = range(image_count, len(surroundings))
        match prompt:
            case TokenIds():
                ids = prompt.ids
                self.vocabulary.check_ids(ids)
                if videos:
                    ids, order = self._video_placeholders.in_ids(ids, order, videos)
                ids = self._surroundings.in_ids(ids, [surroundings[slot] for slot in order])
                return self._placeholders.in_ids(ids, order)
            case RawText():
                text = [TextSegment(prompt.text)]
            case Chat() if self._mistral_chat:
                chat = without_developer_role(prompt)
                _check_indices(chat.image_indices, image_count, "image")
                _check_indices(chat.video_indices, len(videos), "video")
                return self._placeholders.in_ids(
                    self._mistral_chat.encode(chat), chat.image_indices
                )
            case Chat():
                template = self._video_template if videos else self._template
                if template is None:
                    raise InvalidRequestError(
                        "the model has no chat template; send text in its own format"
                    )
                chat = template.adapt(prompt)
                if self._family.orders_tool_results:
                    chat = in_call_order(chat)
                _check_indices(chat.image_indices, image_count, "image")
                _check_indices(chat.video_indices, len(videos), "video")
                order = chat.image_indices
                videos = [image_count + index for index in chat.video_indices]
                text = template.render(chat)
                if chat.add_special_tokens:
                    text = self.vocabulary.double_bos(text)
        if videos:
            text, order = self._video_placeholders.in_text(text, order, videos)
        text = self._surroundings.in_text(text, [surroundings[slot] for slot in order])
        return self._placeholders.in_text(text, order)


def _built_in(template: str | None) -> TemplateSource | None:
    return TemplateSource(template, "the family's built-in template") if template else None


def _layout(variant: Variant, index: int, image: InspectedImage) -> Layout:
    with prefix_errors(image_label(index)):
        if image.size is None:
            raise InvalidRequestError("the tokenizer needs its bytes or its size")
        return variant.layout(image.size)


def _check_indices(shown: Sequence[int], count: int, noun: str) -> None:
    """A chat must show each of the request's images, or videos, and no others."""
    if stray := set(shown).difference(range(count)):
        raise InvalidRequestError(
            f"a message names {noun} index {min(stray)}, but the request has {count} {noun}(s)"
        )
    if unused := set(range(count)).difference(shown):
        index = min(unused)
        raise InvalidRequestError(f"{noun} {index + 1} (index {index}) is in no message")


def _placed_image(image: InspectedImage, layout: Layout, places: list[Placement]) -> PlacedImage:
    return PlacedImage(
        sha256=image.sha256,
        size=layout.size,
        canvas=layout.canvas,
        grids=layout.grids,
        embedding_count=layout.embedding_count,
        placements=tuple(places),
        has_more_frames=image.has_more_frames,
    )


def _placed_video(video: PlannedVideo, layout: VideoLayout, places: list[Placement]) -> PlacedImage:
    plan = video.plan
    return PlacedImage(
        sha256=video.sha256,
        size=plan.video.size,
        canvas=plan.canvas,
        grids=layout.grids,
        embedding_count=layout.embedding_count,
        placements=tuple(places),
        has_more_frames=plan.skips_frames,
        plan=plan,
    )
