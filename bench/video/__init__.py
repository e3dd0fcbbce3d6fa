"""30 s of 1080p: its first token beside stock vLLM, its token count, and a longer clip's memory."""

import tempfile
from pathlib import Path

from bench import fast_model
from bench.options import Options
from bench.report import Report
from bench.video import counting, first_token, memory
from bench.video.footage import camera_clip

# In frames: as phones and streaming services write them, and x264's default.
KEYFRAME_INTERVALS = (60, 250)


def run(options: Options, report: Report) -> None:
    files = {f"keyframe every {interval}": camera_clip(interval) for interval in KEYFRAME_INTERVALS}
    sizes = " and ".join(f"{len(file) / 1e6:.0f}" for file in files.values())
    print(f"Video: 30 s of 1080p in {sizes} MB")
    first_token.compare(files, options, report)
    with tempfile.TemporaryDirectory() as scratch:
        model = fast_model.build_for_video(Path(scratch))
        counting.compare(model, files, options, report)
        memory.compare(model, next(iter(files.values())), options)
