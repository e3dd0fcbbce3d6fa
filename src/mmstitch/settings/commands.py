"""The settings of each command, and of the connector. A command's help lists them in this order."""

from typing import Annotated

from pydantic import Field, PositiveInt

from mmstitch.settings.base import Settings
from mmstitch.settings.groups import (
    GIB,
    MIB,
    AccessSettings,
    BackendSettings,
    CacheSettings,
    ClientSettings,
    DownloadSettings,
    Limits,
    ModelSettings,
    PeerSettings,
    PipelineSettings,
    PromptLimits,
    QueueSettings,
    RedisSettings,
    ServerSettings,
    StoreSettings,
    TextSettings,
    VideoLimits,
    VideoSettings,
)

Concurrency = Annotated[
    int, Field(gt=0, le=1024, description="How many images to work on at once.")
]


class TokenizeSettings(Settings):
    """The settings of `mmstitch tokenize`."""

    checkpoint: ModelSettings
    video: VideoSettings
    text: TextSettings
    limits: Limits
    video_limits: VideoLimits


class EmbedSettings(Settings):
    """The settings of `mmstitch embed`."""

    checkpoint: ModelSettings
    video: VideoSettings
    pipeline: PipelineSettings
    limits: Limits
    video_limits: VideoLimits


class TokenizerSettings(Settings):
    """The settings of `mmstitch serve tokenizer`."""

    checkpoint: ModelSettings
    video: VideoSettings
    text: TextSettings
    server: ServerSettings
    limits: Limits
    video_limits: VideoLimits
    prompt: PromptLimits


class EncoderSettings(Settings):
    """The settings of `mmstitch serve encoder`."""

    checkpoint: ModelSettings
    video: VideoSettings
    server: ServerSettings
    connector_port: int | None = Field(
        None,
        gt=0,
        lt=65536,
        description="A plain TCP port at which vLLM's connector fetches a new image's rows, "
        "without waiting for Redis to take them.",
    )
    pipeline: PipelineSettings
    queue: QueueSettings
    cache: CacheSettings
    limits: Limits
    video_limits: VideoLimits


class _GatewayServerSettings(ServerSettings):
    """A gateway takes two ports in a row."""

    port: int = Field(gt=0, lt=65535, description="The HTTP port. gRPC takes the next one.")


class GatewaySettings(Settings):
    """The settings of `mmstitch serve gateway`."""

    checkpoint: ModelSettings
    video: VideoSettings
    server: _GatewayServerSettings
    peers: PeerSettings
    llm: BackendSettings
    access: AccessSettings
    downloads: DownloadSettings
    limits: Limits
    video_limits: VideoLimits
    prompt: PromptLimits


class _UpServerSettings(ServerSettings):
    """`up` takes four ports in a row, and three for monitoring."""

    port: int = Field(
        8000,
        gt=0,
        lt=65533,
        description="The HTTP port. The gateway's gRPC, the tokenizer and the encoder follow it.",
    )
    monitor_port: int | None = Field(
        None,
        gt=0,
        lt=65534,
        description="The gateway's plain HTTP port for /healthz, /readyz and /metrics. "
        "The tokenizer's and the encoder's follow it.",
    )
    log_requests: bool = Field(False, description="Log a line for each request.")


class UpSettings(Settings):
    """The settings of `mmstitch up`: the three services', less the addresses that join them."""

    checkpoint: ModelSettings
    video: VideoSettings
    text: TextSettings
    server: _UpServerSettings
    llm: BackendSettings
    access: AccessSettings
    downloads: DownloadSettings
    pipeline: PipelineSettings
    queue: QueueSettings
    cache: CacheSettings
    limits: Limits
    video_limits: VideoLimits
    prompt: PromptLimits


class ConnectorSettings(Settings):
    """The settings of the connector inside vLLM. ec_connector_extra_config stands in for flags."""

    redis: RedisSettings
    max_connector_bytes: PositiveInt = Field(
        2 * GIB,
        description="The host memory that the connector takes at start-up, for the embeddings of "
        "waiting requests and of recent ones.",
    )


class BenchSettings(Settings):
    """The settings of `mmstitch bench`."""

    client: ClientSettings
    concurrency: Concurrency = 8


class PruneSettings(Settings):
    """The settings of `mmstitch cache prune`."""

    store: StoreSettings
    client: ClientSettings


class WarmSettings(Settings):
    """The settings of `mmstitch warm`."""

    client: ClientSettings
    concurrency: Concurrency = 8
    patience_seconds: float = Field(
        60, ge=0, description="How long to wait for a service that goes away during the run."
    )
    max_image_bytes: PositiveInt = Field(64 * MIB, description="Largest image file.")
    max_video_bytes: PositiveInt = Field(GIB, description="Largest video file.")
