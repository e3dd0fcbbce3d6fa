"""The client of an mmstitch gateway, and the types that it sends and returns."""

from importlib.metadata import version

from mmstitch.client.asynchronous import AsyncClient
from mmstitch.client.blocking import Client
from mmstitch.errors import MmstitchError
from mmstitch.layout import Grid, Role, Size
from mmstitch.prompt import Chat, Image, ImagePart, Message, RawText, Sampling, TokenIds, ToolCall
from mmstitch.results import (
    Answer,
    CacheResult,
    Embedding,
    PreparedPrompt,
    Summary,
    TextDelta,
    TokenizedPrompt,
)

__version__ = version("mmstitch")
__all__ = [
    "Answer",
    "AsyncClient",
    "CacheResult",
    "Chat",
    "Client",
    "Embedding",
    "Grid",
    "Image",
    "ImagePart",
    "Message",
    "MmstitchError",
    "PreparedPrompt",
    "RawText",
    "Role",
    "Sampling",
    "Size",
    "Summary",
    "TextDelta",
    "TokenIds",
    "TokenizedPrompt",
    "ToolCall",
]
