"""How the commands reach a gateway."""

from typing import Any

from mmstitch import Client
from mmstitch.runtime.tls import tls_from_flags
from mmstitch.settings import ClientSettings


def client_options(settings: ClientSettings) -> dict[str, Any]:
    files = (settings.gateway_tls_ca, settings.gateway_tls_cert, settings.gateway_tls_key)
    return {
        "api_key": settings.api_key.get_secret_value() if settings.api_key else None,
        "namespace": settings.namespace,
        "tls": tls_from_flags(*files),
    }


def connect(settings: ClientSettings) -> Client:
    return Client(settings.gateway, **client_options(settings))
