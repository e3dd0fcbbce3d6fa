"""A checkpoint together with its family: what every service starts from."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families import find_family, load_family
from mmstitch.models.families.base import Family
from mmstitch.settings import ModelSettings
from mmstitch.types.model_info import ModelIdentity, ModelInfo, WorstCase


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family_name: str
    family: Family

    @classmethod
    def open(cls, settings: ModelSettings) -> "Model":
        checkpoint = Checkpoint.open(settings.model, settings.revision)
        name = find_family(checkpoint)
        return cls(checkpoint, name, load_family(name, checkpoint, settings.image_options))

    @cached_property
    def identity(self) -> ModelIdentity:
        configs = [self.checkpoint.config, self.checkpoint.image_config]
        digest = hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()
        options = self.family.image_options.model_dump()
        return ModelIdentity(
            self.checkpoint.revision,
            digest[:32],
            {name: json.dumps(value) for name, value in sorted(options.items())},
        )

    @cached_property
    def info(self) -> ModelInfo:
        worst = self.family.geometry.layout(self.family.geometry.worst_case())
        return ModelInfo(
            self.checkpoint.name,
            self.family_name,
            self.identity,
            self.family.context_length,
            self.family.embedding_width,
            WorstCase(worst.size, worst.embedding_count, token_count=None),
        )
