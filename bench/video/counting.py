"""The time to count a video's tokens, beside transformers' processor, which must decode it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bench.measure import interleaved
from bench.options import Options
from bench.report import Report
from bench.video.footage import QUESTION, padded
from mmstitch import Chat, Client, VideoInfo
from mmstitch.media.video.decode import decode
from mmstitch.models.model import Model
from mmstitch.models.video_variants import VideoVariants
from mmstitch.runtime.video_inspector import inspect_video_file
from mmstitch.runtime.video_planner import lay_out_video
from mmstitch.settings import TokenizeSettings
from mmstitch.types.video import PlannedVideo
from mmstitch_tokenizer.tokenizer import PromptTokenizer
from tests.support import clips
from tests.support.video_reference import VideoReference

TARGET = 20


def compare(model: Path, files: dict[str, bytes], options: Options, report: Report) -> None:
    """We get a new file each time, so that no scan is remembered."""
    reference = VideoReference(model)
    reference.videos.read_frames = _sampled_frames
    text = reference.text(Chat.question(QUESTION, 0, 1))
    prompts = set()
    count_locally = _local_tokenizer(model)
    with options.up("--backend", "none", model=model) as stack, Client(stack.gateway) as client:

        def locally(file: bytes) -> None:
            prompts.add(tuple(count_locally(file)))

        def by_gateway(file: bytes) -> None:
            prompts.add(tuple(client.tokenize(QUESTION, videos=[file]).token_ids))

        def theirs(file: bytes) -> None:
            prompts.add(tuple(reference.inputs(text, [file])["input_ids"][0].tolist()))

        client.tokenize(QUESTION, videos=[clips.clip(8)])  # starts the media worker
        count_locally(clips.clip(8))
        sides = {"in process": locally, "by gateway": by_gateway}
        for name, file in files.items():
            copies = (padded(file) for _ in range(options.samples))
            times = interleaved(sides | {"theirs": theirs}, copies)
            for side in sides:
                work = f"Count tokens, {name}, {side}"
                report.row(work, times[side], "transformers' processor", times["theirs"], TARGET)
    if len(prompts) > 1:
        raise SystemExit("our token IDs differ from transformers'")


def _local_tokenizer(folder: Path) -> Callable[[bytes], list[int]]:
    """The steps of `mmstitch tokenize`, once its model is loaded."""
    settings = TokenizeSettings.load(model=str(folder))
    model = Model.open(settings.checkpoint)
    tokenizer = PromptTokenizer(model, settings.limits, settings.text)
    variant = VideoVariants(model.checkpoint, {}).of({})

    def tokenize(file: bytes) -> list[int]:
        video = inspect_video_file(file, settings.limits, settings.video_limits)
        layout = lay_out_video(video.info, variant, settings.video_limits)
        planned = PlannedVideo(video.sha256, layout.plan)
        return tokenizer.tokenize(Chat.question(QUESTION, 0, 1), [], videos=[planned]).token_ids

    return tokenize


def _sampled_frames(file: bytes, video: VideoInfo, indices: list[int]) -> torch.Tensor:
    """By our decoder, which skips all that it can: (frames, 3, height, width), channels last."""
    frames = np.empty((len(indices), video.size.height, video.size.width, 3), np.uint8)
    for place, (_, pixels) in zip(frames, decode(file, video, indices), strict=True):
        place[:] = pixels
    return torch.from_numpy(frames).permute(0, 3, 1, 2)
