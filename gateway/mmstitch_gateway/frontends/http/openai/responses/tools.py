"""A Responses request's tools as the functions of a chat request, and their calls the other way.

Templates and parsers know only functions. As in vLLM, a function in a namespace gets a longer
name, a custom tool becomes a function of one string, and a tool search that the client runs becomes
a function too. Built-in tools, such as web search, need a server to run them, and are left out.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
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
SEARCH_FUNCTION = "tool_search"
# For a tool search that comes without its own.
_SEARCH_DESCRIPTION = "Finds more tools, and makes them available."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
}


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the request knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"


class ToolSet:
    """One request's tools: those that it declares, and then those that its searches loaded.

    The template lists only the first `listed_count`, so that a search leaves the prompt's start,
    and so the prefix cache, as it is. vLLM's parser and grammar need all of them.
    """

    def __init__(self, request: schema.ResponsesRequest, *, shows_search: bool) -> None:
        self.chat_tools: list[JsonObject] = []
        self._declared: dict[str, DeclaredTool] = {}  # by the function's name
        for tool, function in _functions(_declared_tools(request)):
            if shows_search or tool.type != "tool_search":
                self._add(tool, function)
        self.listed_count = len(self.chat_tools)
        loaded = _latest(_tools_in(request, schema.SearchOutputItem))
        for tool, function in _loadable_functions(loaded):
            if function["name"] not in self._declared:
                self._add(tool, function)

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

    def _add(self, tool: DeclaredTool, function: JsonObject) -> None:
        self.chat_tools.append({"type": "function", "function": function})
        self._declared[function["name"]] = tool


def describe_tools(tools: Sequence[schema.Tool]) -> str:
    """What the model reads as a search's result: a line of JSON for each function."""
    lines = []
    for _, function in _loadable_functions(tools):
        shown = {  # in vLLM's order
            "name": function["name"],
            "parameters": function["parameters"],
            "type": "function",
            "description": function["description"],
        }
        lines.append(json.dumps(without_none(shown), ensure_ascii=False))
    return "\n".join(lines)


def _declared_tools(request: schema.ResponsesRequest) -> list[schema.Tool]:
    tools = request.tools or []
    added = _tools_in(request, schema.AdditionalToolsItem)
    return _latest(tools + added) if added else tools


def _tools_in(
    request: schema.ResponsesRequest,
    kind: type[schema.AdditionalToolsItem] | type[schema.SearchOutputItem],
) -> list[schema.Tool]:
    return [tool for item in request.items if isinstance(item, kind) for tool in item.tools]


def _latest(tools: Iterable[schema.Tool]) -> list[schema.Tool]:
    """Each tool's last definition, in the place of its first. A namespace gathers its members."""
    definitions: dict[tuple[str, str | None], list[schema.Tool]] = {}
    for tool in tools:
        definitions.setdefault((tool.type, tool.name), []).append(tool)
    merged = []
    for versions in definitions.values():
        members = _latest(member for version in versions for member in version.tools or ())
        merged.append(versions[-1].model_copy(update={"tools": members}))
    return merged


def _loadable_functions(tools: Iterable[schema.Tool]) -> Iterator[tuple[DeclaredTool, JsonObject]]:
    return _functions(tool for tool in tools if tool.type != "tool_search")


def _functions(tools: Iterable[schema.Tool]) -> Iterator[tuple[DeclaredTool, JsonObject]]:
    """Each tool that the model can call, and its function."""
    for tool in tools:
        if tool.type in ("function", "custom"):
            yield _function(tool, namespace=None)
        elif tool.type == "namespace":
            members = [member for member in tool.tools or () if member.type == "function"]
            yield from (_function(member, namespace=tool.name) for member in members)
        elif tool.type == "tool_search" and tool.execution == "client":
            function = {
                "name": SEARCH_FUNCTION,
                "description": tool.description or _SEARCH_DESCRIPTION,
                "parameters": tool.parameters or _SEARCH_PARAMETERS,
            }
            yield DeclaredTool(SEARCH_FUNCTION, type=tool.type), function


def _function(tool: schema.Tool, namespace: str | None) -> tuple[DeclaredTool, JsonObject]:
    if not tool.name:
        raise InvalidRequestError(f"tools: a {tool.type} tool has no name", "tools")
    name = function_name(namespace, tool.name)
    function: JsonObject = {"name": name, "description": tool.description}
    if tool.type == "function":
        function["parameters"] = tool.parameters
        function |= without_none({"strict": tool.strict, "defer_loading": tool.defer_loading})
    elif tool.format and tool.format.get("type") == "grammar":
        raise InvalidRequestError("tools: a custom tool's grammar is not supported", "tools")
    else:
        function["parameters"] = _CUSTOM_PARAMETERS
    return DeclaredTool(tool.name, namespace, tool.type), function
