"""Reads the tensors that a tower asks for, checks them, and keeps a digest of each."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint

_PLAIN_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# What AWQ and GPTQ, compressed-tensors, and FP8 keep beside a layer's weight, or in its place.
_QUANTISED_PARTS = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


class TensorSource(Protocol):
    """Tensors by name: a checkpoint's files, or random ones in a test."""

    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> torch.Tensor: ...


class SafetensorsFiles:
    """A checkpoint's one file or many shards. A shard is downloaded when it is first read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._open: dict[str, Any] = {}
        shards = checkpoint.read_shard_index()
        if shards is None:
            whole = checkpoint.weights_file
            shards = dict.fromkeys(self._shard(whole).keys(), whole)
        self._shards = shards

    @property
    def names(self) -> Collection[str]:
        return self._shards.keys()

    def read(self, name: str) -> torch.Tensor:
        shard = self._shards[name]
        try:
            tensor: torch.Tensor = self._shard(shard).get_tensor(name)
        except SafetensorError as error:
            raise SetupError(f"cannot read the tensor {name} from {shard}: {error}") from None
        return tensor

    def _shard(self, name: str) -> Any:
        if name not in self._open:
            path = self._checkpoint.file(name)
            try:
                self._open[name] = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"cannot read {path}: {error}") from None
        return self._open[name]


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, as they go onto a device."""

    source: TensorSource
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    # For the fingerprint: each tensor taken, here or under any prefix, in order. A released tower
    # must therefore keep taking its tensors in the same order, under the same names. Prefixes are
    # left out, so that checkpoints that differ only in how they were saved share their entries.
    digests: list[str] = field(default_factory=list)

    def under(self, *prefixes: str) -> "Weights":
        """Descend to the first of `prefixes` that the checkpoint uses."""
        candidates = [self.prefix + prefix for prefix in prefixes]
        for candidate in candidates:
            # With no choice to make, `take` can name the very tensor that is missing.
            if len(candidates) == 1 or any(
                name.startswith(candidate) for name in self.source.names
            ):
                return replace(self, prefix=candidate)
        raise SetupError(f"the checkpoint has no tensor under {' or '.join(candidates)}")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.source.names

    def count(self, prefix: str) -> int:
        """How many numbered layers there are under `prefix`, by the highest number."""
        start = self.under(prefix).prefix
        names = (name for name in self.source.names if name.startswith(start))
        layers = {name.removeprefix(start).split(".")[0] for name in names}
        return max((int(layer) + 1 for layer in layers if layer.isdecimal()), default=0)

    def shape(self, name: str) -> torch.Size:
        """For the sizes that a config does not spell out."""
        return self._read(name).shape

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """A tensor of exactly this shape, in the tower's dtype and on its device."""
        tensor = self._read(name)
        if tensor.shape != shape:
            raise SetupError(
                f"the tensor {self.prefix}{name} has the shape {list(tensor.shape)}, "
                f"but the config calls for {list(shape)}"
            )
        # A copy, so that nothing keeps the file mapped.
        tensor = tensor.to(self.dtype, copy=True)
        digest = xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy().data)
        self.digests.append(f"{name} {list(shape)} {digest}")
        return tensor.to(self.device)

    def _read(self, name: str) -> torch.Tensor:
        layer = name.removesuffix("weight")
        for part in _QUANTISED_PARTS:
            if self.has(layer + part):
                raise self._quantised(name, f"it has a {part}")
        if not self.has(name):
            raise SetupError(f"the checkpoint has no tensor {self.prefix}{name}")
        tensor = self.source.read(self.prefix + name)
        if tensor.dtype not in _PLAIN_DTYPES:
            raise self._quantised(name, str(tensor.dtype))
        return tensor

    def _quantised(self, name: str, sign: str) -> SetupError:
        return SetupError(
            f"the tensor {self.prefix}{name} is quantised ({sign}); use a checkpoint that "
            "quantises the language model alone, and keeps its vision tower and projector plain"
        )
