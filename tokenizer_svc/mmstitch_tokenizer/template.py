"""Renders a conversation with the checkpoint's chat template."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection, parse_config
from mmstitch.types.prompt import (
    Chat,
    ImagePart,
    Message,
    MessagePart,
    ToolCall,
    ToolReference,
    VideoPart,
)
from mmstitch_tokenizer.content_forms import ContentForm, probe_forms
from mmstitch_tokenizer.developer_role import without_developer_role
from mmstitch_tokenizer.escaping import Escaper, TextSegment, mark_part_end, without_marks
from mmstitch_tokenizer.tool_references import with_tool_names_as_text

# The renderer's own parameters, which a caller's template arguments must not replace.
_RESERVED = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)


class TemplateSource(NamedTuple):
    """A chat template's Jinja text, and where it was read, for messages."""

    text: str
    origin: str


def find_template(checkpoint: Checkpoint) -> TemplateSource | None:
    """The checkpoint's template, from the first of the places where processors have kept it."""
    if text := checkpoint.read_text("chat_template.jinja"):
        return TemplateSource(text, "chat_template.jinja")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if saved := checkpoint.read_json(name).get("chat_template"):
            return _default_template(saved, f"{name}: chat_template")
    return None


def _default_template(saved: Any, origin: str) -> TemplateSource | None:
    """A config holds one template, or several by name: in an object, or in a list."""
    if isinstance(saved, list):
        entries = (parse_config(_NamedTemplate, entry, origin) for entry in saved)
        saved = {entry.name: entry.template for entry in entries}
    if isinstance(saved, dict):
        saved = saved.get("default")
    if not isinstance(saved, str | None):
        raise SetupError(f"{origin} is not a string")
    return TemplateSource(saved, origin) if saved else None


class _NamedTemplate(ConfigSection):
    name: str
    template: str


class ChatTemplate:
    """A model's Jinja chat template, which renders a Chat as text with image placeholders."""

    def __init__(
        self,
        source: TemplateSource,
        named_tokens: Mapping[str, str],
        escaper: Escaper,
        spell_placeholder: Callable[[int], str],
        part_separator: str,
    ) -> None:
        self._source = source.text
        self._named_tokens = named_tokens
        self._escaper = escaper
        self._spell_placeholder = spell_placeholder
        self._part_separator = part_separator
        self._forms = probe_forms(self._render)
        if not self._forms.get("user"):
            try:
                self._render([{"role": "user", "content": "text"}])
            except Exception as error:
                raise SetupError(
                    f"{source.origin}: the chat template does not render: {error}"
                ) from None
            raise SetupError(
                f"{source.origin}: the chat template leaves out the text of a user message"
            )

    def adapt(self, chat: Chat) -> Chat:
        """The chat to render: for a template that has no `developer` role, one without it."""
        knows_developer = '"developer"' in self._source or "'developer'" in self._source
        return chat if knows_developer else without_developer_role(chat)

    def render(self, chat: Chat) -> list[TextSegment]:
        """The prompt's text, cut at each control token that the caller typed."""
        if not chat.messages:
            raise InvalidRequestError("the chat has no messages")
        if taken := sorted(_RESERVED & chat.template_arguments.keys()):
            raise InvalidRequestError(f"{taken[0]!r} cannot be set as a template argument")
        opens_turn = chat.add_generation_prompt and not chat.continue_final_message
        try:
            text = self._render(
                [self._message(message) for message in chat.messages],
                tools=self._escaper.escape(list(chat.tools)) or None,
                add_generation_prompt=opens_turn,
                continue_final_message=chat.continue_final_message,
                **self._escaper.escape(chat.template_arguments),
            )
        except InvalidRequestError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            cause = without_marks(str(error))
            raise InvalidRequestError(f"the chat template refused the chat: {cause}") from None
        return self._escaper.split(text)

    def _render(self, messages: Sequence[Mapping[str, Any]], /, **arguments: Any) -> str:
        conversations: Any = [messages]
        variables = {**self._named_tokens, **arguments}
        rendered: Any = render_jinja_template(
            conversations, chat_template=self._source, **variables
        )
        (text,), _ = rendered
        return str(text)

    def _message(self, message: Message) -> dict[str, Any]:
        role = message.role
        if ContentForm.PARTS not in self._forms.get(role, ContentForm.STRING):
            message = with_tool_names_as_text(message)
        fields = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning": message.reasoning,  # templates read either name
            "reasoning_content": message.reasoning,
            "tool_calls": [_openai_tool_call(call) for call in message.tool_calls],
        }
        given = self._escaper.escape({name: value for name, value in fields.items() if value})
        return {"role": role, "content": self._content(message, role), **given}

    def _content(self, message: Message, role: str) -> str | list[dict[str, str]]:
        """The content in the form that it came in, if the template takes that; else the other."""
        form = ContentForm.STRING if isinstance(message.content, str) else ContentForm.PARTS
        accepted = self._forms.get(role, form)
        if not accepted:
            raise InvalidRequestError(f"the model's chat template has no place for {role} messages")
        if form not in accepted:
            form = accepted

        parts = [self._escaper.escape(p) if isinstance(p, str) else p for p in message.parts]
        text_indices = [index for index, part in enumerate(parts) if isinstance(part, str)]
        for index in text_indices[:-1]:
            parts[index] = mark_part_end(str(parts[index]))
        if form is ContentForm.STRING:
            return self._part_separator.join(map(self._as_text, parts))
        return list(map(self._as_typed_part, parts))

    def _as_text(self, part: MessagePart) -> str:
        assert not isinstance(part, ToolReference)
        if isinstance(part, VideoPart):
            raise InvalidRequestError("the model's chat template has no place for a video there")
        return self._spell_placeholder(part.index) if isinstance(part, ImagePart) else part

    def _as_typed_part(self, part: MessagePart) -> dict[str, str]:
        match part:
            case ImagePart():
                return {"type": "image"}
            case VideoPart():
                return {"type": "video"}
            case ToolReference():
                return {"type": "tool_reference", "name": self._escaper.escape(part.name)}
        return {"type": "text", "text": part}


def _openai_tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
