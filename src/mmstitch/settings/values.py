"""The types of settings' values that need parsing, as a flag or a variable gives them."""

import json
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr


def _split_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _split_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = {}
    for item in _split_list(value):
        name, equals, text = item.partition("=")
        if not equals:
            raise ValueError("write each option as NAME=VALUE, with commas between")
        pairs[name.strip()] = text.strip()
    return pairs


def _check_address(value: Any) -> Any:
    host, _, port = str(value).rpartition(":")
    is_port = port.isdecimal() and 0 < int(port) < 65536
    if not host or "/" in host or not is_port:
        raise ValueError(f"an address is HOST:PORT, not {value!r}")
    return value


def _check_base_url(value: str) -> str:
    """OpenAI clients are given the URL with /v1, so that form is taken too."""
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("a URL starts with http:// or https://, then the host")
    if url.username is not None or url.query or url.fragment:
        raise ValueError("a URL has no user, password or query; a key goes in --backend-api-key")
    path = url.path.rstrip("/").removesuffix("/v1")
    return url._replace(path=path).geturl()


def _split_origins(value: Any) -> Any:
    """vLLM's flag of the same name takes a JSON list, so that form is taken too."""
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return json.loads(value) if is_json else _split_list(value)


def _check_origin(value: str) -> str:
    """An origin as browsers send it: in lower case, and with no slash at its end."""
    origin = value.lower().removesuffix("/")
    url = urlsplit(origin)
    if origin != "*" and not (url.scheme and url.netloc and origin.endswith(url.netloc)):
        raise ValueError(f"an origin is like https://app.example.com, or *; not {value!r}")
    return origin


def _check_token(value: SecretStr) -> SecretStr:
    text = value.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("a key is printable ASCII, because it travels in a header")
    return SecretStr(text)


BaseUrl = Annotated[str, AfterValidator(_check_base_url)]
SecretToken = Annotated[SecretStr, AfterValidator(_check_token)]
Address = Annotated[str, BeforeValidator(_check_address)]
Addresses = Annotated[list[Address], BeforeValidator(_split_list), Field(min_length=1)]
BaseUrls = Annotated[list[BaseUrl], BeforeValidator(_split_list)]
CommaList = Annotated[list[str], BeforeValidator(_split_list)]
Origins = Annotated[
    list[Annotated[str, AfterValidator(_check_origin)]], BeforeValidator(_split_origins)
]
NamedValues = Annotated[dict[str, str], BeforeValidator(_split_pairs)]
