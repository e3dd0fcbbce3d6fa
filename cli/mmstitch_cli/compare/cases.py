"""A chat request to compare, and the images and videos in it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.media_urls import decode_data_url, is_data_url

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class MediaPart:
    """An image or a video in a message."""

    is_video: bool
    url: str  # empty if the part has only a uuid
    uuid: str

    @classmethod
    def of(cls, part: Any) -> "MediaPart | None":
        """None for any other part. The servers judge whether a part is well formed."""
        if not isinstance(part, dict):
            return None
        for key in ("image_url", "video_url"):
            # A table's export gives each part the keys of all the others, as nulls.
            if part.get(key) is not None or part.get("type") == key:
                source = part.get(key)
                url = source.get("url") if isinstance(source, dict) else source
                return cls(key == "video_url", str(url or ""), str(part.get("uuid") or ""))
        return None

    def identity(self) -> bytes:
        """Equal for two parts that a cache takes for one file. A link is known by its text."""
        if is_data_url(self.url):
            with suppress(InvalidRequestError):
                return hashlib.sha256(decode_data_url(self.url)).digest()
        return _digest(self.url) if self.url else self.uuid_identity()

    def uuid_identity(self) -> bytes:
        return _digest(f"uuid:{self.uuid}")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def image_part(url: str) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass(frozen=True)
class Case:
    """One chat request, and what the report calls it."""

    name: str  # "line 7", or a probe's name
    body: JsonObject  # its `messages` are a list of objects

    @property
    def media(self) -> list[MediaPart]:
        return [media for part in self._parts() if (media := MediaPart.of(part))]

    @property
    def text(self) -> str:
        """All that the messages say."""
        texts = (part.get("text") if isinstance(part, dict) else part for part in self._parts())
        return "\n".join(text for text in texts if isinstance(text, str))

    def with_media(self, replace: Callable[[MediaPart], list[JsonObject]]) -> "Case":
        """A copy in which each image or video has become the parts that `replace` gives."""
        messages = []
        for message in self.body["messages"]:
            if isinstance(message.get("content"), list):
                content: list[Any] = []
                for part in message["content"]:
                    media = MediaPart.of(part)
                    content += replace(media) if media else [part]
                message = message | {"content": content or ""}
            messages.append(message)
        return Case(self.name, self.body | {"messages": messages})

    def _parts(self) -> Iterator[Any]:
        for message in self.body["messages"]:
            content = message.get("content")
            yield from content if isinstance(content, list) else [content]
