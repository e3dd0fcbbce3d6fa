"""Checks --allowed-control-tokens, so that no message can forge a turn or an image.

No file lists a model's turn markers. They are whatever its template writes around plain messages.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.types.prompt import Chat, ImagePart, Message, ToolCall
from mmstitch_tokenizer.template import ChatTemplate
from mmstitch_tokenizer.vocabulary import Vocabulary

# Some templates write these into every assistant turn, though they open none.
_THINKING_TAGS = ("<think>", "</think>")

_SYSTEM = Message("system", "d")
_USER = Message("user", "a")
_ASSISTANT = Message("assistant", "b")
_CALL_ID = "call12345"  # Mistral's templates insist on nine characters
_CALLER = Message("assistant", tool_calls=[ToolCall(_CALL_ID, "f", {"x": 1})])
_TOOL = Message("tool", "c", tool_call_id=_CALL_ID, name="f")
# Each is rendered by itself, because a template may refuse some.
_PLAIN_CHATS = (
    [_USER],
    [Message("user", [ImagePart(0), "a"])],
    [_USER, _ASSISTANT, _USER],
    [Message("developer", "d"), _USER],
)


def check_allowed_tokens(
    allowed: Iterable[str],
    vocabulary: Vocabulary,
    template: ChatTemplate,
    family_tokens: Collection[str | None],
) -> None:
    """Raises SetupError for a token that may not pass. `family_tokens` are those of its images."""
    markers = _turn_markers(vocabulary, template).difference(_THINKING_TAGS)
    forbidden = markers.union(family_tokens, vocabulary.configured_tokens())
    for token in allowed:
        if token in forbidden:
            problem = "marks a turn or an image, so a message may never write it"
        elif not vocabulary.has_added(token):
            problem = "is not one of the added tokens of the tokenizer"
        else:
            continue
        raise SetupError(f"--allowed-control-tokens: {token!r} {problem}")


def _turn_markers(vocabulary: Vocabulary, template: ChatTemplate) -> set[str | None]:
    def added_tokens(messages: list[Message]) -> set[str | None]:
        # Without a system turn, a template may write its own, whose text may mention any token.
        for chat in (Chat([_SYSTEM, *messages]), Chat(messages)):
            with suppress(InvalidRequestError):
                text = template.render(template.adapt(chat))
                return set(map(vocabulary.spelling, vocabulary.encode(text)))
        return set()

    # The tags of a call are inside the assistant's turn. Those of its result make a turn.
    of_result = added_tokens([_USER, _CALLER, _TOOL]) - added_tokens([_USER, _CALLER])
    return of_result.union(*map(added_tokens, _PLAIN_CHATS))
