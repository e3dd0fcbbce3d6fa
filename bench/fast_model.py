"""A model that stands in for a GPU's on a CPU: real sizes, and almost no arithmetic.

It is a random Qwen3-VL with the 8B model's image geometry. In float32 a row is 32 kB, as the real
model's is in bfloat16. So decoding, resizing and moving rows cost what they cost in production,
and the tower takes tens of milliseconds.
"""

import json
from pathlib import Path

import transformers

from tests.support import checkpoints

MAX_PIXELS = 1_048_576
WIDTH = 2048
VIDEO_ROWS = 3000
_PIXELS_PER_VIDEO_ROW = 2 * 32 * 32  # a cell of two frames


def build(folder: Path, context_length: int = 8192) -> Path:
    """Write the checkpoint into `folder`."""
    checkpoints.qwen(folder, "qwen3_vl")  # for its vocabulary and chat template
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 65_536, "longest_edge": MAX_PIXELS},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    images.save_pretrained(folder)

    config = transformers.AutoConfig.from_pretrained(folder)
    config.vision_config.update(
        {
            "depth": 3,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 1,
            "patch_size": 16,
            "num_position_embeddings": 2304,
            "deepstack_visual_indexes": [0, 1, 2],
            "out_hidden_size": WIDTH,
        }
    )
    config.text_config.update(
        {
            "hidden_size": WIDTH,
            "intermediate_size": 16,
            "num_attention_heads": 1,
            "max_position_embeddings": context_length,
        }
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    checkpoints.randomise(model, seed=1).save_pretrained(folder)
    return folder


def build_for_video(folder: Path) -> Path:
    """With a budget for a whole video. It is the checkpoint's, so that every peer reads it."""
    build(folder, context_length=16_384)
    config = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 4096, "longest_edge": VIDEO_ROWS * _PIXELS_PER_VIDEO_ROW},
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "video_preprocessor_config.json").write_text(json.dumps(config))
    return folder
