"""The client of an mmstitch gateway, and the types that it sends and returns."""

from importlib import import_module
from typing import TYPE_CHECKING

from mmstitch.errors import MmstitchError
from mmstitch.media.video.frame_list import video_from_frames
from mmstitch.runtime.tls import Tls
from mmstitch.types.cache_reports import (
    CacheStatus,
    EncoderStats,
    Eviction,
    RedisStats,
    ReplicaStats,
)
from mmstitch.types.layout import Grid, RowRole, Size
from mmstitch.types.model_info import GatewayInfo, ModelInfo
from mmstitch.types.prompt import (
    Chat,
    Image,
    ImagePart,
    Message,
    RawText,
    Sampling,
    TokenIds,
    ToolCall,
    ToolReference,
    Video,
    VideoPart,
)
from mmstitch.types.results import (
    Answer,
    CacheResult,
    CacheTier,
    Dtype,
    Embedding,
    FinishReason,
    ImageReport,
    PlacedImage,
    Placement,
    PreparedPrompt,
    Run,
    Summary,
    TextDelta,
    TokenizedPrompt,
)
from mmstitch.types.video import VideoInfo, VideoPlan

if TYPE_CHECKING:
    from mmstitch.client.asynchronous import AsyncClient
    from mmstitch.client.blocking import Client
else:

    def __getattr__(name: str) -> type:
        """The clients load on first use: the connector runs beside vLLM's own gRPC and protobuf."""
        modules = {"AsyncClient": "asynchronous", "Client": "blocking"}
        if name in modules:
            return getattr(import_module(f"mmstitch.client.{modules[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.2.0"
__all__ = [
    "Answer",
    "AsyncClient",
    "CacheResult",
    "CacheStatus",
    "CacheTier",
    "Chat",
    "Client",
    "Dtype",
    "Embedding",
    "EncoderStats",
    "Eviction",
    "FinishReason",
    "GatewayInfo",
    "Grid",
    "Image",
    "ImagePart",
    "ImageReport",
    "Message",
    "MmstitchError",
    "ModelInfo",
    "PlacedImage",
    "Placement",
    "PreparedPrompt",
    "RawText",
    "RedisStats",
    "ReplicaStats",
    "RowRole",
    "Run",
    "Sampling",
    "Size",
    "Summary",
    "TextDelta",
    "Tls",
    "TokenIds",
    "TokenizedPrompt",
    "ToolCall",
    "ToolReference",
    "Video",
    "VideoInfo",
    "VideoPart",
    "VideoPlan",
    "video_from_frames",
]
