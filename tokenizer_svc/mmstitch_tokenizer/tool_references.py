"""References to tools, for a chat format that takes no parts of that kind."""

from dataclasses import replace

from mmstitch.types.prompt import Message, ToolReference


def with_tool_names_as_text(message: Message) -> Message:
    """Each reference becomes its tool's name, as in vLLM. A tool's message has one to a line."""
    if not message.has_tool_references:
        return message
    parts = [part.name if isinstance(part, ToolReference) else part for part in message.parts]
    if message.role == "tool" and all(isinstance(part, str) for part in parts):
        return replace(message, content="\n".join(map(str, parts)))
    return replace(message, content=parts)
