"""A checkpoint together with its family: what every service starts from."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families import find_family, load_family
from mmstitch.models.families.base import Family
from mmstitch.models.mistral_layout import in_layout
from mmstitch.models.variants import Variants
from mmstitch.settings import ModelSettings
from mmstitch.types.model_info import ModelIdentity, ModelInfo, WorstCase


@dataclass(frozen=True)
class Model:
    """A checkpoint's files, and what its family makes of them. It holds no weights."""

    checkpoint: Checkpoint
    family_name: str  # of the family's module
    family: Family

    @classmethod
    def open(cls, settings: ModelSettings) -> "Model":
        """Read the configs, downloading them if need be. Raises SetupError."""
        checkpoint = Checkpoint.open(settings.model, settings.revision)
        checkpoint = in_layout(checkpoint, settings.checkpoint_layout)
        name = find_family(checkpoint)
        family = load_family(name, checkpoint, settings.image_options)
        return cls(checkpoint, name, family)

    @cached_property
    def identity(self) -> ModelIdentity:
        """What services compare, to know that they serve the same model.

        Its inputs are the revision, the contents of two config files, and the image options that
        the family lists as facts. Services of different releases must get the same value.
        """
        configs = [self.checkpoint.config, self.checkpoint.image_config]
        digest = hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()
        options = self.family.image_options.fact_values()
        options_as_json = {name: json.dumps(options[name]) for name in sorted(options)}
        return ModelIdentity(self.checkpoint.revision, digest[:32], options_as_json)

    @cached_property
    def variants(self) -> Variants:
        """Its geometry under the image options that requests set."""
        return Variants(self.family)

    @cached_property
    def info(self) -> ModelInfo:
        """What GetInfo reports. Only the tokenizer can add the worst case's token count."""
        worst = self.family.geometry.worst_layout()
        return ModelInfo(
            name=self.checkpoint.name,
            family=self.family_name,
            identity=self.identity,
            context_length=self.family.context_length,
            embedding_width=self.family.embedding_width,
            worst_case=WorstCase(worst.size, worst.embedding_count, token_count=None),
        )
