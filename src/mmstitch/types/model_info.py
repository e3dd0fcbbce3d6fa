"""What a service says about its model."""

from collections.abc import Mapping
from dataclasses import dataclass

from mmstitch.errors import IncompatibleError
from mmstitch.types.layout import Size


@dataclass(frozen=True)
class ModelIdentity:
    """A model's identity: two services must agree on it before they share results."""

    revision: str | None  # the hub commit, or the label given to a folder
    config_digest: str  # of config.json and the checkpoint's image settings
    image_options: Mapping[str, str]

    def require(self, expected: "ModelIdentity", service: str) -> None:
        """Raise, naming the difference, unless this is the model that a caller expects."""
        # A folder has no revision unless it was given one, and may be a copy of any commit.
        if self.revision and expected.revision and self.revision != expected.revision:
            difference = f"revision {self.revision}, not {expected.revision}"
        elif self.config_digest != expected.config_digest:
            difference = "a model with another config.json or other image settings"
        elif self.image_options != expected.image_options:
            difference = f"image options {self.image_options}, not {expected.image_options}"
        else:
            return
        raise IncompatibleError(f"the {service} runs {difference}")


@dataclass(frozen=True)
class WorstCase:
    """The most that one image can cost."""

    size: Size
    embedding_count: int
    token_count: int | None  # only the tokenizer has the vocabulary to count these


@dataclass(frozen=True)
class ModelInfo:
    """The model that a service runs: its identity, its dimensions and its costliest image."""

    name: str
    family: str
    identity: ModelIdentity
    context_length: int
    embedding_width: int
    worst_case: WorstCase


@dataclass(frozen=True)
class GatewayInfo:
    """What a gateway says about itself."""

    version: str  # of mmstitch
    model: ModelInfo
    backend: str  # what runs the language model: "local", "vllm" or "none"
    features: tuple[str, ...] = ()  # what it supports beyond release 0.1
