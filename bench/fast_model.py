"""A model that stands in for a GPU's on a CPU: real sizes, and almost no arithmetic.

It is a random Qwen3-VL with the 8B model's image geometry. In float32 a row is 32 kB, as the real
model's is in bfloat16. So decoding, resizing and moving rows cost what they cost in production,
and the tower takes tens of milliseconds.
"""

from pathlib import Path

import transformers

from tests.support import checkpoints

MAX_PIXELS = 1_048_576
WIDTH = 2048


def build(folder: Path) -> Path:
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
            "max_position_embeddings": 8192,
        }
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    checkpoints.randomise(model, seed=1).save_pretrained(folder)
    return folder
