"""The type of a parsed JSON object, for the HTTP frontend and the vLLM backend."""

from typing import Any

JsonObject = dict[str, Any]


def without_none(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
