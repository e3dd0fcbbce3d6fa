"""Finds the videos' places in a prompt, and marks them as images' places are marked.

From there on a video takes an image's steps. The videos are numbered after the images: with two
images, video 0 has the slot 2.
"""

import re
from collections.abc import Sequence

from mmstitch.errors import InvalidRequestError
from mmstitch_tokenizer.escaping import TextSegment
from mmstitch_tokenizer.vocabulary import Vocabulary


class VideoPlaceholders:
    """Replaces each video's placeholder with the image placeholder, and says which is which.

    `images` and `videos` list the slots of each kind, in the order that the prompt shows them.
    Both methods also return the slots of both kinds together, in that order.
    """

    def __init__(self, spellings: Sequence[str], vocabulary: Vocabulary, image_token: int) -> None:
        self._spellings = spellings
        self._vocabulary = vocabulary
        self._image_token = image_token
        self._image_spelling = str(vocabulary.spelling(image_token))
        # A regular expression for a placeholder of either kind.
        self.pattern = "|".join(map(re.escape, [*spellings, self._image_spelling]))

    def in_text(
        self, segments: Sequence[TextSegment], images: Sequence[int], videos: Sequence[int]
    ) -> tuple[list[TextSegment], list[int]]:
        rewritten = []
        is_video: list[bool] = []
        for segment in segments:
            if not segment.is_escaped:
                found = re.findall(self.pattern, segment.text)
                is_video += [spelling != self._image_spelling for spelling in found]
                segment = TextSegment(re.sub(self.pattern, self._image_spelling, segment.text))
            rewritten.append(segment)
        return rewritten, self._interleave(is_video, images, videos)

    def in_ids(
        self, ids: Sequence[int], images: Sequence[int], videos: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        if not self._vocabulary.has_added(self._spellings[-1]):
            raise InvalidRequestError(
                f"token IDs cannot mark a video's place, because {self._spellings[-1]} is no "
                "token of this model; send text or a chat"
            )
        marks = [tuple(self._vocabulary.encode([TextSegment(text)])) for text in self._spellings]
        rewritten = []
        is_video = []
        start = 0
        while start < len(ids):
            mark = next((m for m in marks if tuple(ids[start : start + len(m)]) == m), ())
            token = self._image_token if mark else ids[start]
            if token == self._image_token:
                is_video.append(bool(mark))
            rewritten.append(token)
            start += len(mark) or 1
        return rewritten, self._interleave(is_video, images, videos)

    def _interleave(
        self, is_video: Sequence[bool], images: Sequence[int], videos: Sequence[int]
    ) -> list[int]:
        _check_count(is_video.count(False), self._image_spelling, len(images), "image")
        _check_count(is_video.count(True), self._spellings[-1], len(videos), "video")
        remaining = {False: iter(images), True: iter(videos)}
        return [next(remaining[kind]) for kind in is_video]


def _check_count(found: int, spelling: str, expected: int, noun: str) -> None:
    if found != expected:
        raise InvalidRequestError(
            f"the prompt has {found} {spelling} placeholder(s) for {expected} {noun}(s)"
        )
