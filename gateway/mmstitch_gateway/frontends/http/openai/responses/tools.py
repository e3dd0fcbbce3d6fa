"""A Responses request's tools as the functions of a chat request, and their calls the other way.

Templates and parsers know only functions. As in vLLM, a function in a namespace gets a longer
name, and a custom tool becomes a function of one string. Built-in tools, such as web search, need
a server to run them, and are not shown to the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mmstitch.errors import InvalidRequestError
from mmstitch_gateway.frontends.http.openai.responses import schema
from mmstitch_gateway.json_object import JsonObject, without_none

CUSTOM_INPUT = "input"  # the one parameter of a custom tool's function
# This is part of the prompt, so it is vLLM's to the letter.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        CUSTOM_INPUT: {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the request knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ToolSet:
    """One request's tools."""

    def __init__(self, tools: Sequence[schema.Tool]) -> None:
        self.chat_tools: list[JsonObject] = []
        self._declared: dict[str, DeclaredTool] = {}  # by the function's name
        for tool in tools:
            if tool.type in ("function", "custom"):
                self._add(tool, namespace=None)
            elif tool.type == "namespace":
                for member in tool.tools or ():
                    if member.type == "function":
                        self._add(member, namespace=tool.name)

    def called(self, name: str) -> DeclaredTool:
        """The tool that the model means by a function's name."""
        return self._declared.get(name) or DeclaredTool(name)

    def chosen_function(self, name: str) -> str:
        """The function that a `tool_choice` names. A name that is unique needs no namespace."""
        if name in self._declared:
            return name
        matches = [function for function, tool in self._declared.items() if tool.name == name]
        if len(matches) != 1:
            raise InvalidRequestError(
                f"tool_choice: {len(matches)} tools are named {name[:200]!r}", "tool_choice"
            )
        return matches[0]

    def _add(self, tool: schema.Tool, namespace: str | None) -> None:
        if not tool.name:
            raise InvalidRequestError(f"tools: a {tool.type} tool has no name", "tools")
        name = function_name(namespace, tool.name)
        function: JsonObject = {"name": name, "description": tool.description}
        is_custom = tool.type == "custom"
        if not is_custom:
            function["parameters"] = tool.parameters
            function |= without_none({"strict": tool.strict, "defer_loading": tool.defer_loading})
        elif tool.format and tool.format.get("type") == "grammar":
            raise InvalidRequestError("tools: a custom tool's grammar is not supported", "tools")
        else:
            function["parameters"] = _CUSTOM_PARAMETERS
        self.chat_tools.append({"type": "function", "function": function})
        self._declared[name] = DeclaredTool(tool.name, namespace, is_custom)
