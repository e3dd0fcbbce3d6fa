"""The shorthands that the client and the commands accept for prompts and images."""

import os
from collections.abc import Sequence
from pathlib import Path

from mmstitch.errors import InvalidImageError, InvalidRequestError
from mmstitch.types.prompt import Chat, Image, Prompt

# A string stands for one user turn, after the images.
PromptLike = Prompt | str
# A string is a path.
ImageLike = Image | bytes | str | os.PathLike[str]


def as_prompt(prompt: PromptLike, image_count: int) -> Prompt:
    if not isinstance(prompt, PromptLike):
        raise TypeError(
            f"a prompt is a str, Chat, RawText or TokenIds, not {type(prompt).__name__}"
        )
    return Chat.question(prompt, image_count) if isinstance(prompt, str) else prompt


def as_images(images: Sequence[ImageLike]) -> list[Image]:
    if isinstance(images, str | bytes | os.PathLike | Image):
        raise TypeError("images is a list, even for one image")
    return list(map(as_image, images))


def as_image(image: ImageLike) -> Image:
    if isinstance(image, Image):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return Image(bytes(image))
    if not isinstance(image, str | os.PathLike):
        raise TypeError(
            f"an image is a path, a file's bytes or an mmstitch.Image, not {image!r:.80}"
        )
    try:
        data = Path(image).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {os.fspath(image)}: {error.strerror}") from None
    if not data:
        raise InvalidImageError(f"{os.fspath(image)}: the file is empty")
    return Image(data)
