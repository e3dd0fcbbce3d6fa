"""Pixtral and Mistral 3 in Mistral's own layout: Pixtral's backbone, under other tensor names."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

import torch

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.mistral import VISION_SECTION
from mmstitch.models.families.pixtral import PixtralGeometry
from mmstitch.models.mistral_layout import ROTATED_WEIGHTS, rope_row_order
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.resizing.opencv_cubic import resize_like_opencv
from mmstitch_encoder.towers.backbones.pixtral import Pixtral, PixtralBlock, PixtralConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.mlp import Mlp
from mmstitch_encoder.towers.nn.norms import RmsNorm
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import TensorSource, Weights

_NORM_EPS = 1e-5  # a constant of the reference


class _MistralVisionParams(PixtralConfig):
    hidden_act: Literal["silu"] = "silu"  # the reference has no other


class _MistralProjectorParams(DigestedConfig):
    facts = Facts(always=("adapter_bias", "add_pre_mm_projector_layer_norm", "mm_projector_id"))

    adapter_bias: bool = True
    add_pre_mm_projector_layer_norm: bool = False
    mm_projector_id: str = ""


class _MistralBlock(PixtralBlock):
    """Pixtral's block under Mistral's names."""

    qkv_names = ("attention.wq", "attention.wk", "attention.wv")
    out_name = "attention.wo"
    gate_up_names = ("feed_forward.w1", "feed_forward.w3")
    down_name = "feed_forward.w2"


@dataclass(frozen=True)
class _ReorderedForRope:
    """A checkpoint's tensors, with the rows of the q and k weights in the order of our RoPE."""

    source: TensorSource
    config: PixtralConfig

    @property
    def names(self) -> Collection[str]:
        return self.source.names

    def read(self, name: str) -> torch.Tensor:
        tensor = self.source.read(name)
        width = self.config.hidden_size
        # A tensor of another shape is left for `Weights` to report.
        if name.endswith(ROTATED_WEIGHTS) and tensor.shape == (width, width):
            return tensor[rope_row_order(width, self.config.head_width)]
        return tensor


class MistralTower(Tower):
    """The backbone, Mistral 3's norm and merge of patches if it has them, and the projector."""

    def __init__(self, model: Model, weights: Weights) -> None:
        vision = model.checkpoint.parse(_MistralVisionParams, VISION_SECTION)
        config = model.checkpoint.parse(_MistralProjectorParams, VISION_SECTION)
        pixels = ClipPixelConfig()  # mistral-common's mean and deviation are CLIP's
        merge = cast(PixtralGeometry, model.family.geometry).merge
        super().__init__(patch_size=vision.patch_size, configs=(vision, config), merge=merge)

        reordered = replace(weights, source=_ReorderedForRope(weights.source, vision))
        self._backbone = Pixtral(
            reordered.under("vision_encoder."),
            vision,
            pixels,
            feature_layers=[vision.num_hidden_layers],
            block_class=_MistralBlock,
        )
        width = vision.hidden_size
        self._norm = None
        if config.add_pre_mm_projector_layer_norm:
            self._norm = RmsNorm.load(weights, "pre_mm_projector_norm", width, _NORM_EPS)
        self._merger = None
        if config.mm_projector_id:
            name = "patch_merger.merging_layer"
            inputs = width * merge**2
            self._merger = Linear.load(weights, name, inputs=inputs, outputs=width, bias=False)
        outputs = model.family.embedding_width
        self._projector = Mlp(
            weights.under("vision_language_adapter."),
            up="w_in",
            down="w_out",
            inputs=width,
            hidden=outputs,
            outputs=outputs,
            activation="gelu",
            bias=config.adapter_bias,
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        resized = resize_like_opencv(picture.pixels, layout.canvas)
        return [self.piece(torch.from_numpy(resized))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._backbone(pieces)
        if self._norm:
            features = self._norm(features)
        if self._merger:
            squares = merge_squares(features, pieces, self.merge, channel_first=True)
            features = self._merger(squares)
        return self.unpack(self._projector(features), pieces)


def load(model: Model, weights: Weights) -> Tower:
    return MistralTower(model, weights)
