"""What a caller sends: a prompt in one of three forms, images, videos, and sampling settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmstitch.errors import InvalidRequestError
from mmstitch.types.layout import Size

ROLES = ("system", "developer", "user", "assistant", "tool")

# Stop strings are searched for after every token.
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256


def parse_sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise InvalidRequestError(f"a SHA-256 has 64 hexadecimal digits, not {text[:80]!r}")
    return text.lower()


@dataclass(frozen=True)
class Image:
    """An image file's bytes, or the hash of a cached one. A size is enough to count tokens."""

    data: bytes | None = field(default=None, repr=False)
    sha256: str | None = None
    size: Size | None = None


@dataclass(frozen=True)
class Video:
    """A video file's bytes, or the hash of a cached one."""

    data: bytes | None = field(default=None, repr=False)
    sha256: str | None = None


@dataclass(frozen=True)
class ImagePart:
    """An image inside a message, by its index in the request's images."""

    index: int


@dataclass(frozen=True)
class VideoPart:
    """A video inside a message, by its index in the request's videos."""

    index: int


@dataclass(frozen=True)
class ToolReference:
    """A tool that a search has found. A template may write out its definition, or pass over it."""

    name: str


MessagePart = str | ImagePart | VideoPart | ToolReference


@dataclass(frozen=True)
class ToolCall:
    """A function call that the assistant made in an earlier turn."""

    id: str
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. Its content is text, or a list of texts and media."""

    role: str
    content: str | Sequence[MessagePart] = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # the call that a tool message answers
    name: str | None = None
    reasoning: str | None = None  # an earlier assistant turn's thinking

    def __post_init__(self) -> None:
        # Templates build control tokens out of the role, so it cannot be free text.
        if self.role not in ROLES:
            raise InvalidRequestError(
                f"a message's role is one of {', '.join(ROLES)}, not {self.role[:80]!r}"
            )

    @property
    def parts(self) -> Sequence[MessagePart]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def has_tool_references(self) -> bool:
        return any(isinstance(part, ToolReference) for part in self.parts)


@dataclass(frozen=True)
class Chat:
    """A conversation. A placeholder or control token typed anywhere in it is ordinary text."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # end inside the last message, and open no new turn
    add_special_tokens: bool = False  # add the tokenizer's BOS even if the template wrote one

    @classmethod
    def question(cls, text: str, image_count: int = 0, video_count: int = 0) -> "Chat":
        """One user turn: the images, the videos, then the text."""
        images = [ImagePart(index) for index in range(image_count)]
        videos = [VideoPart(index) for index in range(video_count)]
        return cls([Message("user", [*images, *videos, text])])

    @property
    def image_indices(self) -> list[int]:
        """The index of each image part, in the conversation's order."""
        parts = (part for message in self.messages for part in message.parts)
        return [part.index for part in parts if isinstance(part, ImagePart)]

    @property
    def video_indices(self) -> list[int]:
        """The index of each video part, in the conversation's order."""
        parts = (part for message in self.messages for part in message.parts)
        return [part.index for part in parts if isinstance(part, VideoPart)]


@dataclass(frozen=True)
class RawText:
    """Text in the model's own format, with a placeholder for each image."""

    text: str


@dataclass(frozen=True)
class TokenIds:
    """Token IDs with unexpanded placeholders."""

    ids: Sequence[int]


Prompt = Chat | RawText | TokenIds


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. None takes the checkpoint's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    skip_special_tokens: bool = True  # in the answer's text; some models mark tool calls with them

    def __post_init__(self) -> None:
        if self.max_tokens is not None and not 0 < self.max_tokens < 2**32:
            raise InvalidRequestError(f"max_tokens is from 1 to 2^32 - 1, not {self.max_tokens}")
        if self.temperature is not None and not 0 <= self.temperature <= 100:
            raise InvalidRequestError(f"temperature is from 0 to 100, not {self.temperature}")
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise InvalidRequestError(f"top_p is from 0 to 1, not {self.top_p}")
        if self.seed is not None and not -(2**63) <= self.seed < 2**63:
            raise InvalidRequestError(f"seed is a 64-bit signed integer, not {self.seed}")
        if (
            isinstance(self.stop, str)
            or len(self.stop) > _MAX_STOPS
            or not all(0 < len(stop) <= _MAX_STOP_LENGTH for stop in self.stop)
        ):
            raise InvalidRequestError(
                f"stop is a list of up to {_MAX_STOPS} strings, "
                f"each of 1 to {_MAX_STOP_LENGTH} characters"
            )
