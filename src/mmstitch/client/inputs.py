"""The shorthands that the client and the commands accept for prompts and images."""

import os
from pathlib import Path

from mmstitch.errors import InvalidImageError, InvalidRequestError
from mmstitch.prompt import Chat, Image, Prompt

# A string stands for one user turn, after the images.
PromptLike = Prompt | str
# A string is a path.
ImageLike = Image | bytes | str | os.PathLike[str]


def as_prompt(prompt: PromptLike, image_count: int) -> Prompt:
    return Chat.question(prompt, image_count) if isinstance(prompt, str) else prompt


def as_image(image: ImageLike) -> Image:
    if isinstance(image, Image):
        return image
    if isinstance(image, bytes):
        return Image(image)
    try:
        data = Path(image).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {os.fspath(image)}: {error.strerror}") from None
    if not data:
        raise InvalidImageError(f"{os.fspath(image)}: the file is empty")
    return Image(data)
