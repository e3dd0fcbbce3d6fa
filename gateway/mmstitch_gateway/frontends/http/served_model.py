"""What the HTTP routes need to know of the model, and of the backend that runs it."""

from dataclasses import dataclass
from typing import Self

from mmstitch.errors import UnknownModelError
from mmstitch_gateway.backends.base import BackendCapabilities
from mmstitch_gateway.core.gateway import Gateway


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What a request's parser is told. It is plain data, because a parser may run in a thread."""

    name: str
    capabilities: BackendCapabilities
    engine_version: str | None  # vLLM's, if that is the backend

    @classmethod
    def of(cls, gateway: Gateway) -> Self:
        return cls(
            name=gateway.info.name,
            capabilities=gateway.capabilities,
            engine_version=gateway.engine_version,
        )

    def runs_on_vllm(self, *releases: str) -> bool:
        """Whether the backend is one of these releases of vLLM, such as "0.32"."""
        return any((self.engine_version or "").startswith(f"{release}.") for release in releases)

    def name_in_reply(self, requested: str | None) -> str:
        """A backend that knows several names answers under the one that was asked for."""
        return (requested if self.capabilities.model_names else None) or self.name


def resolve_model_name(gateway: Gateway, name: str | None) -> str:
    """The name of the model or adapter that a request means. Raises UnknownModelError."""
    if not name or name == gateway.info.name or not gateway.capabilities.model_names:
        return gateway.info.name
    if name not in gateway.other_model_names:
        raise UnknownModelError(f"there is no model {name[:200]!r}")
    return name
