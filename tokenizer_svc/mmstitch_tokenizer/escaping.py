"""Prevents control token injection: one that is typed in a message stays plain text.

The template has to see whole messages, and its output has to be tokenized whole: tokens merge
across the edge of a message. So typed control tokens pass through the template between marks,
and the rendered text is cut only there. The template's own control tokens have no marks.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

# Digits survive all that a template does to text: JSON escapes, repr, changes of case. A caller
# cannot guess them. Only the first is a 9, so digits typed beside a mark cannot shift a match.
_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(32))
_OPEN = _MARK + "0"  # before a typed control token
_CLOSE = _MARK + "1"  # after it
_PART_END = _MARK + "2"  # after a text part of a message
_ANY_MARK = re.compile(f"{_MARK}[012]")


class TextSegment(NamedTuple):
    """A segment of a prompt's text that is tokenized on its own."""

    text: str
    is_escaped: bool = False  # a control token that the caller typed, to be read as plain text


def without_marks(text: str) -> str:
    return _ANY_MARK.sub("", text)


def mark_part_end(text: str) -> str:
    """Mark the end of a text part. Joined to the next part, it could spell a control token."""
    body = text.rstrip()  # the template may trim it first
    if not body:
        return text
    return body + _PART_END + text[len(body) :]


class Escaper:
    """Marks the control tokens in a caller's text, and finds them again in the rendered prompt."""

    def __init__(self, control_tokens: Iterable[str], placeholder_pattern: str) -> None:
        longest_first = sorted(control_tokens, key=len, reverse=True)
        control = "|".join([*map(re.escape, longest_first), placeholder_pattern])
        self._control = re.compile(control)
        self._boundary = re.compile(f"{_OPEN}(?P<typed>{control}){_CLOSE}|{_OPEN}|{_CLOSE}")

    def escape(self, value: Any) -> Any:
        """Mark the control tokens in a string, or in every string of a JSON value."""
        if isinstance(value, str):
            return self._control.sub(_enclose, value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def split(self, rendered: str) -> list[TextSegment]:
        """Cut rendered text at its marks. One whose partner the template dropped still cuts."""
        rendered = self._join_parts(rendered)
        segments = []
        start = 0
        for match in self._boundary.finditer(rendered):
            segments.append(TextSegment(rendered[start : match.start()]))
            segments.append(TextSegment(match["typed"] or "", is_escaped=True))
            start = match.end()
        segments.append(TextSegment(rendered[start:]))
        # The first stays even if it is empty: only the start of a text gets SentencePiece's space.
        first, *rest = segments
        return [first, *(segment for segment in rest if segment.text)]

    def _join_parts(self, rendered: str) -> str:
        """Remove the marks at the ends of parts, and mark a control token that spans two parts."""
        pieces = rendered.split(_PART_END)
        if len(pieces) == 1:
            return rendered
        part_ends = list(accumulate(len(piece) for piece in pieces[:-1]))

        def enclose_if_joined(match: re.Match[str]) -> str:
            first_part = bisect_right(part_ends, match.start())
            last_part = bisect_right(part_ends, match.end() - 1)
            return match[0] if first_part == last_part else _enclose(match)

        return self._control.sub(enclose_if_joined, "".join(pieces))


def _enclose(match: re.Match[str]) -> str:
    return _OPEN + match[0] + _CLOSE
