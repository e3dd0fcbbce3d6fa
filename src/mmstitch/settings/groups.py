"""The groups of settings, each for one concern. `commands` puts them together."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr, ValidationInfo, field_validator

from mmstitch.settings.base import Settings
from mmstitch.settings.values import (
    Address,
    Addresses,
    BaseUrls,
    CommaList,
    NamedValues,
    Origins,
    SecretToken,
)

MIB = 2**20
GIB = 2**30
DEFAULT_NAMESPACE = "default"
DEFAULT_GATEWAY = "127.0.0.1:8001"

DtypeChoice = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    Field(description="auto is bfloat16 where the hardware has it natively, else float32."),
]


class ModelSettings(Settings):
    """Which model to serve. All services of a fleet must agree on these."""

    model: str = Field(description="A Hugging Face model name, or a folder.")
    revision: str | None = Field(
        None, description="A branch, tag or commit on the hub; for a folder, a label."
    )
    checkpoint_layout: Literal["auto", "mistral"] = Field(
        "auto",
        description="mistral reads params.json, consolidated.safetensors and tekken.json. "
        "auto does so only if there is no config.json.",
    )
    image_options: NamedValues = Field(
        {}, description="Overrides of the family's image options, as NAME=VALUE,NAME=VALUE."
    )


class TextSettings(Settings):
    """How the tokenizer turns text into IDs."""

    tokenizer_mode: Literal["file", "transformers"] = Field(
        "file",
        description="file follows the checkpoint's tokenizer.json. "
        "transformers gives the IDs that transformers, and so vLLM, gives.",
    )
    fix_mistral_regex: bool = Field(
        False,
        description="Correct the split pattern in the tokenizer.json of Mistral Small 3.1 and "
        "its relatives, to the one in Mistral's own tokenizer.",
    )
    allowed_control_tokens: CommaList = Field(
        [],
        description="Control tokens that a message's text may write, such as "
        "<think>,</think>,<tool_call>,</tool_call>. Turn markers and placeholders never pass.",
    )


class Limits(Settings):
    """The largest image and request that are accepted."""

    max_image_bytes: PositiveInt = Field(64 * MIB, description="Largest image file.")
    max_image_pixels: PositiveInt = Field(256_000_000, description="Most pixels in an image.")
    max_image_side: PositiveInt = Field(200_000, description="Most pixels along an image's side.")
    max_request_images: PositiveInt = Field(64, description="Most images and videos in a request.")
    max_request_pixels: PositiveInt = Field(512_000_000, description="Most pixels in a request.")
    max_request_bytes: int = Field(256 * MIB, gt=0, lt=2 * GIB, description="Largest request.")
    max_header_seconds: float = Field(
        2, gt=0, description="Most CPU time for reading an image's header."
    )


class VideoSettings(Settings):
    """How videos are sampled and resized."""

    video_options: NamedValues = Field(
        {},
        description="Overrides of the family's video options, as NAME=VALUE,NAME=VALUE. "
        "For a gateway's requests, the gateway's apply.",
    )


class VideoLimits(Settings):
    """The largest video that is accepted."""

    max_video_bytes: PositiveInt = Field(GIB, description="Largest video file.")
    max_video_seconds: PositiveInt = Field(4 * 3600, description="Longest video.")
    max_video_pixels: PositiveInt = Field(
        8192 * 4352, description="Most pixels in a video's frame. More than 8K are never read."
    )
    max_video_rows: PositiveInt = Field(262_144, description="Most embedding rows for a video.")


class PromptLimits(Settings):
    """The largest prompt that is accepted."""

    max_prompt_bytes: PositiveInt | None = Field(
        None,
        description="Largest prompt, without its images. "
        "Default: 8 bytes for each token of the context, and at least 1 MiB.",
    )

    def prompt_bytes(self, context_length: int) -> int:
        return self.max_prompt_bytes or max(MIB, 8 * context_length)


class ServerSettings(Settings):
    """How a service listens, bounds its load, logs and stops."""

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(gt=0, lt=65536, description="The port to listen on.")
    monitor_port: int | None = Field(
        None, gt=0, lt=65536, description="A plain HTTP port for /healthz, /readyz and /metrics."
    )
    tls_cert: Path | None = Field(None, description="The server's certificate chain, as PEM.")
    tls_key: Path | None = Field(None, description="The key of --tls-cert.")
    tls_client_ca: Path | None = Field(
        None, description="Require a certificate from callers, signed by one of these authorities."
    )
    max_open_requests: PositiveInt = Field(
        2048, description="Most requests being answered; more are refused."
    )
    max_open_request_bytes: PositiveInt = Field(
        GIB, description="Most bytes of open requests and their downloads; more are refused."
    )
    transfer_timeout_seconds: float = Field(
        120, gt=0, description="How long a request may take to arrive, or a reply stay unread."
    )
    shutdown_delay_seconds: float = Field(
        0, ge=0, description="How long after SIGTERM to report not ready, and still take requests."
    )
    drain_seconds: float = Field(
        25, ge=0, description="How long requests in flight may run on after the shutdown delay."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe messages to log."
    )
    log_format: Literal["text", "json"] = Field("text", description="The form of log lines.")
    log_requests: bool = Field(True, description="Log a line for each request.")


class PipelineSettings(Settings):
    """How images are decoded and run through the tower."""

    dtype: DtypeChoice = "auto"
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto",
        description="Where the tower runs. auto takes a usable GPU, or else the CPU. "
        "cuda refuses to start without one.",
    )
    batch_tokens: PositiveInt | None = Field(
        None, description="Most tower tokens in a batch. Default: 32768 on a GPU, 1024 on a CPU."
    )
    max_decoded_bytes: PositiveInt = Field(
        2 * GIB, description="Most bytes of full-size pixels held at once; more images wait."
    )
    max_decode_seconds: float = Field(
        5,
        gt=0,
        description="Most CPU time for decoding an image, "
        "and as much again for each 100 million pixels and each 16 MiB of its file. "
        "HEIC and AVIF get twice that, and JPEG XL, JPEG 2000 and QOI four times.",
    )


class QueueSettings(Settings):
    """How much work may wait for an encoder's tower."""

    max_queue_tokens: PositiveInt = Field(
        2**21, description="Most tower tokens waiting or running; more are refused."
    )


class RedisSettings(Settings):
    """How to reach the Redis tier."""

    redis_url: SecretStr | None = Field(
        None,
        description="The shared cache: redis://HOST:PORT, redis+cluster://HOST:PORT,... or "
        "redis+sentinel://HOST:PORT,.../NAME. rediss in place of redis means TLS.",
    )
    redis_password: SecretStr | None = Field(None, description="In place of one in --redis-url.")
    redis_timeout_seconds: float = Field(
        2,
        gt=0,
        description="How long one Redis operation may take, "
        "and as long again for each 32 MiB that it moves.",
    )


class StoreSettings(Settings):
    """How to reach the durable tier."""

    store_url: str | None = Field(
        None, description="The durable cache behind Redis: a folder, or s3://BUCKET/PREFIX."
    )
    store_timeout_seconds: float = Field(
        5,
        gt=0,
        description="How long one operation of the store may take, "
        "and as long again for each 32 MiB that it moves.",
    )


class CacheSettings(Settings):
    """An encoder's cache tiers."""

    redis: RedisSettings
    store: StoreSettings
    store_live_traffic: bool = Field(
        False, description="Write what requests encode to the store too, not only what is warmed."
    )
    cache_ttl_seconds: PositiveInt = Field(
        7 * 24 * 3600, description="How long an entry stays in Redis after its last use."
    )
    tile_ttl_seconds: NonNegativeInt = Field(
        300, description="How long a tile stays cached for similar images. 0 turns that off."
    )
    memory_cache_bytes: NonNegativeInt = Field(
        GIB, description="The size of each encoder's memory tier."
    )
    memory_cache_ttl_seconds: PositiveInt = Field(
        3600, description="How long an entry stays in the memory tier."
    )
    max_pending_write_bytes: PositiveInt = Field(
        512 * MIB,
        description="Most bytes waiting to be written to Redis, and as many to the store; "
        "more are not written.",
    )


class BackendSettings(Settings):
    """What runs the language model, and how much the gateway holds for it."""

    dtype: DtypeChoice = "auto"
    backend: Literal["local", "vllm", "none"] = Field(
        "local", description="What runs the language model: transformers, vLLM servers, or nothing."
    )
    backend_url: BaseUrls = Field(
        [],
        validate_default=True,
        description="The vLLM servers, as URL,URL. A host name stands for all its addresses.",
    )
    backend_api_key: SecretToken | None = Field(None, description="The vLLM servers' --api-key.")
    backend_model: str | None = Field(
        None, description="The model's name on the vLLM servers, if they do not know it as --model."
    )
    backend_transport: Literal["auto", "inline", "connector"] = Field(
        "auto",
        description="How embeddings reach vLLM: in the request, or from Redis through the "
        "connector. auto takes the connector on each server that has it.",
    )
    max_embedding_bytes: PositiveInt = Field(
        4 * GIB, description="Most bytes of embeddings held for requests; more are refused."
    )
    max_generations: PositiveInt | None = Field(
        None,
        description="Most generations waiting or running; more are refused. "
        "Default: 64 with the local backend, 1024 with vLLM.",
    )
    max_loop_lag_seconds: float = Field(
        0.1,
        gt=0,
        description="Once the gateway's event loop has lagged this much for a second, "
        "it is saturated, and new requests are refused.",
    )

    @field_validator("backend_url")
    @classmethod
    def _goes_with_vllm(cls, urls: list[str], info: ValidationInfo) -> list[str]:
        is_vllm = info.data.get("backend") == "vllm"
        if urls and not is_vllm:
            raise ValueError("it needs --backend vllm")
        if is_vllm and not urls:
            raise ValueError("--backend vllm needs it")
        return urls


class AccessSettings(Settings):
    """Who may call the gateway, in which namespace, and what a caller may choose."""

    namespace: str = Field(
        DEFAULT_NAMESPACE, description="The part of the cache for admin keys, or if there are none."
    )
    api_keys: SecretStr | None = Field(
        None, description="Callers' keys, each as NAMESPACE:KEY, with commas or newlines between."
    )
    admin_keys: SecretStr | None = Field(
        None, description="Keys that may administer the cache, and choose any namespace."
    )
    allowed_origins: Origins = Field(
        [], description="The web pages that may call the HTTP port (CORS): ORIGIN,ORIGIN or *."
    )
    allow_request_image_options: bool = Field(
        False, description="Let a request's mm_processor_kwargs set image and video options."
    )


class DownloadSettings(Settings):
    """How the gateway downloads the images and videos that a request names by URL."""

    allowed_image_hosts: CommaList = Field(
        [],
        description="Where http(s) images and videos may come from: HOST, HOST:PORT or *.DOMAIN, "
        "with commas. * is any host whose addresses are public.",
    )
    image_download_timeout_seconds: float = Field(
        10, gt=0, description="How long one image's download may take, with its redirects."
    )
    video_download_timeout_seconds: float = Field(
        60, gt=0, description="How long one video's download may take, with its redirects."
    )


class PeerSettings(Settings):
    """How the gateway reaches the tokenizers and the encoders."""

    tokenizer: Addresses = Field(description="The tokenizers, as HOST:PORT,HOST:PORT.")
    encoder: Addresses = Field(description="The encoders, as HOST:PORT,HOST:PORT.")
    peer_tls_ca: str | None = Field(
        None,
        description="Call tokenizers and encoders with TLS, and trust these authorities: "
        "a PEM file, or system.",
    )
    peer_tls_cert: Path | None = Field(
        None, description="The certificate to show tokenizers and encoders."
    )
    peer_tls_key: Path | None = Field(None, description="The key of --peer-tls-cert.")


class ClientSettings(Settings):
    """How a command reaches a gateway."""

    gateway: Address = Field(DEFAULT_GATEWAY, description="The gateway's gRPC address.")
    api_key: SecretToken | None = Field(None, description="The key to show the gateway.")
    namespace: str | None = Field(None, description="With an admin key: the part of the cache.")
    gateway_tls_ca: str | None = Field(
        None,
        description="Call the gateway with TLS, and trust these authorities: "
        "a PEM file, or system.",
    )
    gateway_tls_cert: Path | None = Field(None, description="The certificate to show the gateway.")
    gateway_tls_key: Path | None = Field(None, description="The key of --gateway-tls-cert.")
