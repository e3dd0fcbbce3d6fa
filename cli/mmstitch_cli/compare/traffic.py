"""Counts how much of a file's traffic a cache could serve."""

from dataclasses import dataclass, field

from mmstitch_cli.compare.cases import Case

_MAX_REMEMBERED = 1_000_000  # files, at about 100 bytes each


@dataclass
class Traffic:
    """A file's requests, and their images and videos."""

    requests: int = 0
    with_media: int = 0
    files: int = 0
    videos: int = 0
    repeats: int = 0  # files that had come before, in any request
    _seen: set[bytes] = field(default_factory=set)

    def add(self, case: Case) -> None:
        media = case.media
        self.requests += 1
        if media:
            self.with_media += 1
        for part in media:
            self.files += 1
            if part.is_video:
                self.videos += 1
            identity = part.identity()
            if identity in self._seen:
                self.repeats += 1
            if not self.is_full:
                self._seen.add(identity)
                if part.uuid:  # a later request may send that alone
                    self._seen.add(part.uuid_identity())

    @property
    def is_full(self) -> bool:
        """Whether further new files are forgotten, so that their repeats count as new."""
        return len(self._seen) >= _MAX_REMEMBERED

    @property
    def repeat_share(self) -> float | None:
        return self.repeats / self.files if self.files else None
