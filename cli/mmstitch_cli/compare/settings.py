"""Where the two servers are, and how to call them."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from mmstitch.settings import Settings
from mmstitch.settings.values import SecretToken


def _server_root(value: str) -> str:
    """The URL before /v1, from HOST:PORT, an OpenAI client's base URL or the chat route's."""
    value = value.strip()
    url = urlsplit(value if "://" in value else f"http://{value}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("a URL starts with http:// or https://, then the host")
    if url.username is not None or url.query or url.fragment:
        raise ValueError("a URL has no user, password or query; a key has a flag of its own")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return url._replace(path=path).geturl()


_ServerUrl = Annotated[str, AfterValidator(_server_root)]


class CompareSettings(Settings):
    """The settings of `mmstitch compare`."""

    gateway_url: _ServerUrl = Field(description="The gateway's HTTP address, with or without /v1.")
    vllm_url: _ServerUrl = Field(description="A stock vLLM server that takes images itself.")
    api_key: SecretToken | None = Field(None, description="The key to show the gateway.")
    vllm_api_key: SecretToken | None = Field(None, description="The stock server's --api-key.")
    gateway_tls_ca: str | None = Field(
        None,
        description="Call the gateway with TLS, and trust these authorities: "
        "a PEM file, or system.",
    )
    gateway_tls_cert: Path | None = Field(None, description="The certificate to show the gateway.")
    gateway_tls_key: Path | None = Field(None, description="The key of --gateway-tls-cert.")
