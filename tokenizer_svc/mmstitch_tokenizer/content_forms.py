"""Finds out whether a chat template takes a message's content as a string or as parts.

Templates differ, even between roles, and the wrong form rarely raises: the text is left out, or
a Python list is printed into the prompt. So each role is tried once in each form.
"""

import re
from collections.abc import Callable
from enum import Flag, auto
from typing import Any

from mmstitch.types.prompt import ROLES

_PROBE = "probe7f3a"
_PRINTED_LIST = re.compile(rf"""text["']: ?["']{_PROBE}""")
_CALL_ID = "call12345"  # Mistral's templates insist on nine characters
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}


class ContentForm(Flag):
    """How a message's content is given to a template: as one string, or as a list of parts."""

    STRING = auto()
    PARTS = auto()


def probe_forms(render: Callable[[list[dict[str, Any]]], str]) -> dict[str, ContentForm]:
    """The forms that reach the prompt, by role. A role that always raises is left out."""
    forms: dict[str, ContentForm] = {}

    def message(role: str, text: str, form: ContentForm | None = None) -> dict[str, Any]:
        accepted = form or forms.get(role) or ContentForm.STRING
        content = text if ContentForm.STRING in accepted else [{"type": "text", "text": text}]
        return {"role": role, "content": content}

    def conversation(role: str, form: ContentForm) -> list[dict[str, Any]]:
        probe = message(role, _PROBE, form)
        user = message("user", "u")
        match role:
            case "user":
                return [probe]
            case "assistant":
                return [user, probe, user]
            case "tool":
                caller = message("assistant", "") | {"tool_calls": [_CALL]}
                return [user, caller, probe | {"tool_call_id": _CALL_ID, "name": "f"}]
        return [probe, user]

    for role in dict.fromkeys(["user", "assistant", *ROLES]):  # later roles need these two
        for form in ContentForm:
            try:
                text = render(conversation(role, form))
            except Exception:
                continue
            forms.setdefault(role, ContentForm(0))
            if _PROBE in text and not _PRINTED_LIST.search(text):
                forms[role] |= form
    return forms
