"""The type of a parsed JSON object, for the HTTP frontend and the vLLM backend."""

from typing import Any

JsonObject = dict[str, Any]
