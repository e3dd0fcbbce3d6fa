"""Remembers the files that did harm, so that sending one again does none."""

from cachetools import TTLCache

from mmstitch.errors import InvalidRequestError

# Not for ever: a sound file is blamed too, if it happens to be there at two unrelated crashes.
QUARANTINE_SECONDS = 600
_MAX_FILES = 10_000


class Quarantine:
    """The files to refuse unread, by hash. What one namespace sent says nothing to another."""

    def __init__(self) -> None:
        self._errors: TTLCache[tuple[str, str], tuple[type[InvalidRequestError], str]]
        self._errors = TTLCache(_MAX_FILES, QUARANTINE_SECONDS)

    def add(self, namespace: str, sha256: str, cause: InvalidRequestError) -> InvalidRequestError:
        """Returns the error with which the file is refused from now on."""
        kind = type(cause)
        message = f"{cause}; its hash is {sha256}"
        self._errors[namespace, sha256] = kind, message
        return kind(message)

    def check(self, namespace: str, sha256: str) -> None:
        """Raises the error that the file first caused, if it is in quarantine."""
        if known := self._errors.get((namespace, sha256)):
            kind, message = known
            raise kind(message)
