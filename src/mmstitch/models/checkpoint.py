"""A model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mmstitch.errors import SetupError, first_problem

# Fetched up front. Weights come later, and only the shards that a service reads.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
)
# Fetched when a video needs it. Offline, the hub's client refuses a copy that lacks a file that is
# asked for, and a copy that was made for images lacks this one.
_VIDEO_FILE = "video_preprocessor_config.json"
_IMAGE_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"
_INDEX_SUFFIX = ".index.json"
# A safetensors file or an index, inside the model's folder.
_WEIGHTS_NAME = r"^(\w[\w.-]*/)*\w[^/]*\.safetensors(\.index\.json)?$"


class ConfigSection(BaseModel):
    """The keys that we read from one section of a checkpoint's config. Others are ignored."""

    model_config = ConfigDict(frozen=True, extra="ignore")


_Section = TypeVar("_Section", bound=BaseModel)


def parse_config(kind: type[_Section], values: Any, source: str) -> _Section:
    """Validate `values`. The SetupError for a bad one names it and its `source`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        field, problem = first_problem(error)
        raise SetupError(": ".join(filter(None, (source, field, problem)))) from None


class _WeightsConfig(ConfigSection):
    transformers_weights: str | None = Field(None, pattern=_WEIGHTS_NAME)


class _ShardIndex(ConfigSection):
    weight_map: dict[str, str]


class SavedConfig(NamedTuple):
    """A processor's settings, and where they were read."""

    values: dict[str, Any]
    source: str


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder of files. Every method raises SetupError for a file that is unusable."""

    config_file: ClassVar[str] = "config.json"

    name: str  # as the user gave it: a path, or an ID on the hub
    folder: Path
    revision: str | None = None  # the hub commit, or the label given to a folder
    on_hub: bool = False

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        """Open a folder, or else download a hub model's configs and tokenizer files."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder, revision)
        if name.startswith((".", "/", "~")):
            raise SetupError(f"unknown model {name!r}: there is no such folder")
        folder = _download(name, revision, _SMALL_FILES)
        # The hub's cache names a snapshot's folder after its commit.
        return cls(name, folder, revision=folder.name, on_hub=True)

    def holds(self, name: str) -> bool:
        """Whether the model has this file. A hub model's is downloaded, if it has not been."""
        path = self.folder / name
        if self.on_hub and not path.exists():
            _download_if_there(self.name, self.revision, name)
        return path.is_file()

    def file(self, name: str) -> Path:
        """The path of a file that must exist, downloaded first if need be."""
        if not self.holds(name):
            raise SetupError(f"the model {self.name!r} has no {name}")
        return self.folder / name

    def read_text(self, name: str) -> str | None:
        """A file's text, or None if there is no such file."""
        path = self.folder / name
        try:
            return path.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(f"cannot read {path}: {error}") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        text = self.read_text(name)
        try:
            values = {} if text is None else json.loads(text)
        except ValueError as error:
            raise SetupError(f"{self.folder / name} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise SetupError(f"{self.folder / name} does not hold a JSON object")
        return values

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's config, which must exist."""
        self.file(self.config_file)
        return self.read_json(self.config_file)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    @cached_property
    def _image_settings(self) -> SavedConfig:
        nested = self._nested_in_processor("image_processor")
        return nested or SavedConfig(self.read_json(_IMAGE_FILE), _IMAGE_FILE)

    @cached_property
    def _video_settings(self) -> SavedConfig:
        if nested := self._nested_in_processor("video_processor"):
            return nested
        if self.on_hub and not (self.folder / _VIDEO_FILE).exists():
            _download(self.name, self.revision, [*_SMALL_FILES, _VIDEO_FILE])
        if values := self.read_json(_VIDEO_FILE):
            return SavedConfig(values, _VIDEO_FILE)
        return self._image_settings

    def _nested_in_processor(self, key: str) -> SavedConfig | None:
        values = _object_at(self.read_json(_PROCESSOR_FILE), key, _PROCESSOR_FILE)
        return SavedConfig(values, f"{_PROCESSOR_FILE}: {key}") if values else None

    @property
    def image_config(self) -> dict[str, Any]:
        """The image processor's settings, which transformers 5 nests in the processor's."""
        return self._image_settings.values

    @property
    def image_config_source(self) -> str:
        """Where `image_config` is from, for messages: a file, and maybe a key in it."""
        return self._image_settings.source

    @property
    def video_config(self) -> dict[str, Any]:
        """The video processor's settings. Older checkpoints have only the image processor's."""
        return self._video_settings.values

    @property
    def video_config_source(self) -> str:
        """Where `video_config` is from, for messages."""
        return self._video_settings.source

    @cached_property
    def weights_file(self) -> str:
        """The name of the file with all the tensors, or else of the shards' index.

        The order is transformers'. A merged fine-tune often has its base model's index left over.
        """
        if named := self.parse(_WeightsConfig).transformers_weights:
            return named
        return self._whole_or_index("model.safetensors")

    def _whole_or_index(self, whole: str) -> str:
        index = whole + _INDEX_SUFFIX
        is_sharded = not self.holds(whole) and self.holds(index)
        return index if is_sharded else whole

    def read_shard_index(self) -> dict[str, str] | None:
        """The shard of each tensor, by the tensor's name. None if `weights_file` has them all."""
        name = self.weights_file
        if not name.endswith(_INDEX_SUFFIX):
            return None
        self.file(name)
        return parse_config(_ShardIndex, self.read_json(name), name).weight_map

    def section(self, name: str) -> dict[str, Any]:
        """One object of config.json, such as vision_config. It is empty if it is absent."""
        return _object_at(self.config, name, self.config_file)

    def parse(self, kind: type[_Section], section: str | None = None) -> _Section:
        """Parse config.json, or one section of it."""
        if section is None:
            return parse_config(kind, self.config, self.config_file)
        return parse_config(kind, self.section(section), f"{self.config_file}: {section}")

    def parse_with_defaults(
        self, kind: type[_Section], section: str, default_type: str
    ) -> _Section:
        """Parse a section that may be of any model type, and may omit that type's defaults."""
        values = self.section(section)
        if not values.keys() >= kind.model_fields.keys():
            # Asking transformers costs seconds, so it is done only when a key is absent.
            from transformers import CONFIG_MAPPING

            model_type = values.get("model_type", default_type)
            if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
                values = CONFIG_MAPPING[model_type]().to_dict() | values
        return parse_config(kind, values, f"{self.config_file}: {section}")

    def parse_image_config(self, kind: type[_Section]) -> _Section:
        """Parse the image processor's settings, which must exist."""
        # The reference's class defaults belong to one checkpoint, and would be silently wrong here.
        if not self.image_config:
            raise SetupError(f"the model {self.name!r} has no {_IMAGE_FILE}")
        # To transformers' image processors, a switch that is null is off.
        values = {
            key: False if key.startswith("do_") and value is None else value
            for key, value in self.image_config.items()
        }
        return parse_config(kind, values, self.image_config_source)

    def parse_video_config(self, kind: type[_Section]) -> _Section:
        return parse_config(kind, *self._video_settings)


def _object_at(values: Mapping[str, Any], key: str, source: str) -> dict[str, Any]:
    found = values.get(key) or {}
    if not isinstance(found, dict):
        raise SetupError(f"{source}: {key} is not an object")
    return found


def _download_if_there(name: str, revision: str | None, file: str) -> None:
    """Asked for a file that a model lacks, the hub's client would print a warning."""
    from huggingface_hub import list_repo_files

    with suppress(Exception):  # offline, `_download` goes by the local copy, or says why it cannot
        if file not in list_repo_files(name, revision=revision):
            return
    _download(name, revision, [file])


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        cause = "it is not a folder, it is not downloaded, and the hub did not supply it"
    except (errors.HfHubHTTPError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
    raise SetupError(f"cannot open the model {name!r}: {cause}")
