"""Keeps control tokens that were typed in a message apart from those that the template writes.

The template has to see whole messages, and its output has to be tokenized whole: tokens merge
across the edge of a message. So typed control tokens pass through the template between marks,
and the rendered text is cut only there.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# Digits survive all that a template does to text: JSON escapes, repr, changes of case. A caller
# cannot guess them. Only the first is a 9, so digits typed beside a mark cannot shift a match.
_MARK = "9" + "".join(secrets.choice("012345678") for _ in range(32))
_OPEN, _CLOSE, _SEAM = (_MARK + kind for kind in "012")
_ANY_MARK = re.compile(f"{_MARK}[012]")


class Stretch(NamedTuple):
    """A part of a prompt's text that is tokenized on its own."""

    text: str
    is_typed: bool = False  # a control token's spelling, to be read as plain text


def without_marks(text: str) -> str:
    return _ANY_MARK.sub("", text)


def with_seam(text: str) -> str:
    """Mark the end of a text that the template may join to the next one."""
    body = text.rstrip()  # the template may trim it first
    return body + _SEAM + text[len(body) :] if body else text


class Escaper:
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

    def split(self, rendered: str) -> list[Stretch]:
        """Cut rendered text at its marks. One whose partner the template dropped still cuts."""
        rendered = self._close_seams(rendered)
        stretches, start = [], 0
        for match in self._boundary.finditer(rendered):
            stretches.append(Stretch(rendered[start : match.start()]))
            stretches.append(Stretch(match["typed"] or "", is_typed=True))
            start = match.end()
        stretches.append(Stretch(rendered[start:]))
        return stretches[:1] + [stretch for stretch in stretches[1:] if stretch.text]

    def _close_seams(self, rendered: str) -> str:
        """Remove the seams, and mark any control token that was typed across one."""
        *before, _ = pieces = rendered.split(_SEAM)
        if not before:
            return rendered
        seams = [0]
        for piece in before:
            seams.append(seams[-1] + len(piece))

        def enclose_if_joined(match: re.Match[str]) -> str:
            crosses = bisect_right(seams, match.start()) != bisect_right(seams, match.end() - 1)
            return _enclose(match) if crosses else match[0]

        return self._control.sub(enclose_if_joined, "".join(pieces))


def _enclose(match: re.Match[str]) -> str:
    return _OPEN + match[0] + _CLOSE
