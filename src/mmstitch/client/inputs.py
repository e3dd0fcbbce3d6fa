"""The shorthands that the client and the commands accept for prompts, images and videos."""

import os
from collections.abc import Sequence
from pathlib import Path

from mmstitch.errors import InvalidImageError, InvalidRequestError, InvalidVideoError
from mmstitch.media.kinds import HEAD_BYTES, is_video
from mmstitch.types.prompt import Chat, Image, Prompt, Video

# A string stands for one user turn, after the images and videos.
PromptLike = Prompt | str
# A string is a path.
ImageLike = Image | bytes | str | os.PathLike[str]
VideoLike = Video | bytes | str | os.PathLike[str]


def as_prompt(prompt: PromptLike, image_count: int, video_count: int = 0) -> Prompt:
    if not isinstance(prompt, PromptLike):
        raise TypeError(
            f"a prompt is a str, Chat, RawText or TokenIds, not {type(prompt).__name__}"
        )
    return Chat.question(prompt, image_count, video_count) if isinstance(prompt, str) else prompt


def as_images(images: Sequence[ImageLike]) -> list[Image]:
    _require_list(images, "image")
    return list(map(as_image, images))


def as_videos(videos: Sequence[VideoLike]) -> list[Video]:
    _require_list(videos, "video")
    return list(map(as_video, videos))


def as_files(files: Sequence[ImageLike | VideoLike]) -> list[Image | Video]:
    _require_list(files, "image")
    return list(map(as_file, files))


def as_image(image: ImageLike) -> Image:
    if isinstance(image, Image):
        return image
    forms = "an image is a path, a file's bytes or an mmstitch.Image"
    return Image(_read(image, forms, InvalidImageError))


def as_video(video: VideoLike) -> Video:
    if isinstance(video, Video):
        return video
    forms = "a video is a path, a file's bytes or an mmstitch.Video"
    return Video(_read(video, forms, InvalidVideoError))


def as_file(file: ImageLike | VideoLike) -> Image | Video:
    """A path or bytes are an image, unless they start as a video does."""
    if isinstance(file, Image | Video):
        return file
    data = as_image(file).data or b""
    return Video(data) if is_video(data[:HEAD_BYTES]) else Image(data)


def _require_list(files: object, noun: str) -> None:
    if isinstance(files, str | bytes | os.PathLike | Image | Video):
        raise TypeError(f"{noun}s is a list, even for one {noun}")


def _read(file: object, forms: str, invalid: type[InvalidRequestError]) -> bytes:
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"{forms}, not {file!r:.80}")
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {os.fspath(file)}: {error.strerror}") from None
    if not data:
        raise invalid(f"{os.fspath(file)}: the file is empty")
    return data
