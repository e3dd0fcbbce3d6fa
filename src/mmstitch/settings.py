"""Every setting. A field `redis_url` is the flag `--redis-url` and `MMSTITCH_REDIS_URL`."""

from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

MIB = 2**20
GIB = 2**30
DEFAULT_NAMESPACE = "default"
DEFAULT_GATEWAY = "127.0.0.1:8001"


def _split_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _split_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in _split_list(value)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("write each option as NAME=VALUE, with commas between")
    return {name.strip(): text.strip() for name, _, text in pairs}


def _check_address(value: Any) -> Any:
    host, _, port = str(value).rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"an address is HOST:PORT, not {value!r}")
    return value


def _check_base_url(value: str) -> str:
    """OpenAI clients are given the URL with /v1, so that form is taken too."""
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("a URL starts with http:// or https://, then the host")
    if url.username is not None or url.query or url.fragment:
        raise ValueError("a URL has no user, password or query; a key goes in --backend-api-key")
    return url._replace(path=url.path.rstrip("/").removesuffix("/v1")).geturl()


def _without_file_marks(value: Any) -> Any:
    """A value that was read from a file often ends in a newline, and may start with a BOM."""
    return value.strip("\N{BYTE ORDER MARK}\r\n") if isinstance(value, str) else value


def _check_token(value: SecretStr) -> SecretStr:
    text = value.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("a key is printable ASCII, because it travels in a header")
    return SecretStr(text)


BaseUrl = Annotated[str, AfterValidator(_check_base_url)]
Token = Annotated[SecretStr, AfterValidator(_check_token)]
Address = Annotated[str, BeforeValidator(_check_address)]
Addresses = Annotated[list[Address], NoDecode, BeforeValidator(_split_list), Field(min_length=1)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MMSTITCH_", env_ignore_empty=True, frozen=True)

    _clean = field_validator("*", mode="before")(_without_file_marks)


class ModelSettings(Settings):
    model: str = Field(description="A Hugging Face model name, or a folder.")
    revision: str | None = Field(
        None, description="A branch, tag or commit on the hub; for a folder, a label."
    )
    image_options: Annotated[dict[str, str], NoDecode, BeforeValidator(_split_pairs)] = Field(
        {}, description="Overrides of the family's image options, as NAME=VALUE,NAME=VALUE."
    )


class Limits(Settings):
    max_image_bytes: PositiveInt = Field(64 * MIB, description="Largest image file.")
    max_image_pixels: PositiveInt = Field(256_000_000, description="Most pixels in an image.")
    max_image_side: PositiveInt = Field(200_000, description="Most pixels along an image's side.")
    max_request_images: PositiveInt = Field(64, description="Most images in a request.")
    max_request_pixels: PositiveInt = Field(512_000_000, description="Most pixels in a request.")
    max_request_bytes: int = Field(256 * MIB, gt=0, lt=2 * GIB, description="Largest request.")


class PromptLimits(Limits):
    max_prompt_bytes: PositiveInt | None = Field(
        None,
        description="Largest prompt, without its images. "
        "Default: 8 bytes for each token of the context, and at least 1 MiB.",
    )

    def prompt_bytes(self, context_length: int) -> int:
        return self.max_prompt_bytes or max(MIB, 8 * context_length)


class ServerSettings(Settings):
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
        2048, description="Most requests being received or answered; more are refused."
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


class DtypeSettings(Settings):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="auto is bfloat16 where the hardware has it natively, else float32."
    )


class PipelineSettings(DtypeSettings):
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


class QueueSettings(PipelineSettings):
    max_queue_tokens: PositiveInt = Field(
        2**21, description="Most tower tokens waiting or running; more are refused."
    )


class RedisSettings(Settings):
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


class CacheSettings(RedisSettings):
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
        512 * MIB, description="Most bytes waiting to be written to Redis; more are not written."
    )


class BackendSettings(DtypeSettings):
    backend: Literal["local", "vllm", "none"] = Field(
        "local", description="What runs the language model: transformers, vLLM servers, or nothing."
    )
    backend_url: Annotated[list[BaseUrl], NoDecode, BeforeValidator(_split_list)] = Field(
        [],
        validate_default=True,
        description="The vLLM servers, as URL,URL. A host name stands for all its addresses.",
    )
    backend_api_key: Token | None = Field(None, description="The vLLM servers' --api-key.")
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

    @field_validator("backend_url")
    @classmethod
    def _goes_with_vllm(cls, urls: list[str], info: ValidationInfo) -> list[str]:
        if bool(urls) != (info.data.get("backend") == "vllm"):
            raise ValueError("it needs --backend vllm" if urls else "--backend vllm needs it")
        return urls


class AccessSettings(Settings):
    namespace: str = Field(
        DEFAULT_NAMESPACE, description="The part of the cache for admin keys, or if there are none."
    )
    api_keys: SecretStr | None = Field(
        None, description="Callers' keys, each as NAMESPACE:KEY, with commas or newlines between."
    )
    admin_keys: SecretStr | None = Field(
        None, description="Keys that may administer the cache, and choose any namespace."
    )


class DownloadSettings(Settings):
    allowed_image_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split_list)] = Field(
        [],
        description="Where http(s) images may come from: HOST, HOST:PORT or *.DOMAIN, with commas.",
    )
    image_download_timeout_seconds: float = Field(
        10, gt=0, description="How long one image's download may take, with its redirects."
    )


# The settings of each command. Help lists the last base class first.


class TokenizeSettings(Limits, ModelSettings):
    pass


class EmbedSettings(Limits, PipelineSettings, ModelSettings):
    pass


class TokenizerSettings(PromptLimits, ServerSettings, ModelSettings):
    pass


class EncoderSettings(Limits, CacheSettings, QueueSettings, ServerSettings, ModelSettings):
    connector_port: int | None = Field(
        None,
        gt=0,
        lt=65536,
        description="A plain TCP port at which vLLM's connector fetches a new image's rows, "
        "without waiting for Redis to take them.",
    )


class GatewaySettings(
    PromptLimits, DownloadSettings, AccessSettings, BackendSettings, ServerSettings, ModelSettings
):
    port: int = Field(gt=0, lt=65535, description="The HTTP port. gRPC takes the next one.")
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


class UpSettings(
    PromptLimits,
    CacheSettings,
    QueueSettings,
    DownloadSettings,
    AccessSettings,
    BackendSettings,
    ServerSettings,
    ModelSettings,
):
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


class ConnectorSettings(RedisSettings):
    """Of the connector inside vLLM, which takes them from its ec_connector_extra_config too."""

    max_connector_bytes: PositiveInt = Field(
        2 * GIB,
        description="The host memory that the connector takes at start-up, for the embeddings of "
        "waiting requests and of recent ones.",
    )


class ClientSettings(Settings):
    gateway: Address = Field(DEFAULT_GATEWAY, description="The gateway's gRPC address.")
    api_key: Token | None = Field(None, description="The key to show the gateway.")
    namespace: str | None = Field(None, description="With an admin key: the part of the cache.")
    gateway_tls_ca: str | None = Field(
        None,
        description="Call the gateway with TLS, and trust these authorities: "
        "a PEM file, or system.",
    )
    gateway_tls_cert: Path | None = Field(None, description="The certificate to show the gateway.")
    gateway_tls_key: Path | None = Field(None, description="The key of --gateway-tls-cert.")


class LoadSettings(ClientSettings):
    concurrency: int = Field(8, gt=0, le=1024, description="How many images to work on at once.")


class WarmSettings(LoadSettings):
    patience_seconds: float = Field(
        60, ge=0, description="How long to wait for a service that goes away during the run."
    )
    max_image_bytes: PositiveInt = Field(64 * MIB, description="Largest image file.")
