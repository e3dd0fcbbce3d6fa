"""`mmstitch tokenize`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from mmstitch.client.inputs import as_image
from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import prefix_errors
from mmstitch.models.model import Model
from mmstitch.models.video_variants import VideoVariants
from mmstitch.runtime.inspector import inspect_files
from mmstitch.runtime.video_inspector import check_video_bytes, inspect_video_file
from mmstitch.runtime.video_planner import lay_out_video
from mmstitch.settings import TokenizeSettings, VideoLimits
from mmstitch.types.prompt import Chat, Image, Prompt, RawText, TokenIds
from mmstitch.types.results import PlacedImage, Run
from mmstitch.types.video import PlannedVideo
from mmstitch_cli.units import parse_size


def tokenize(
    settings: TokenizeSettings,
    prompt: Annotated[str, typer.Argument(help="One user turn, after the images and videos.")],
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE|WxH", help="An image, or a size that stands for one."),
    ] = None,
    video: Annotated[list[str] | None, typer.Option(metavar="FILE", help="A video.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="PROMPT is text in the model's own format.")
    ] = False,
    ids: Annotated[
        bool, typer.Option("--ids", help="PROMPT is comma-separated token IDs.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the IDs and the media's layout as JSON.")
    ] = False,
) -> None:
    """Print a prompt's token IDs. Needs no servers and no weights."""
    from mmstitch_tokenizer.tokenizer import PromptTokenizer

    image_names, video_names = image or [], video or []
    parsed = _prompt(prompt, len(image_names), len(video_names), raw, ids)
    images = inspect_files([_image(name) for name in image_names], settings.limits, image_names)
    model = Model.open(settings.checkpoint)
    videos = _plan_videos(video_names, model, settings)
    tokenizer = PromptTokenizer(model, settings.limits, settings.text)
    result = tokenizer.tokenize(parsed, images, videos=videos)
    if as_json:
        media = {"images": result.images, "videos": result.videos}
        described = {key: list(map(_describe, placed)) for key, placed in media.items()}
        print(json.dumps(vars(result) | described))
        return
    print(",".join(map(str, result.token_ids)))
    for name, placed in zip(image_names, result.images, strict=True):
        typer.echo(f"{name}: {_summary(placed)}", err=True)
    for name, planned, placed in zip(video_names, videos, result.videos, strict=True):
        frames = f"{len(planned.plan.frames)} of {planned.plan.video.frame_count} frames"
        typer.echo(f"{name}: {frames}, {_summary(placed)}", err=True)
    typer.echo(f"{len(result.token_ids)} tokens", err=True)


def _prompt(text: str, image_count: int, video_count: int, raw: bool, ids: bool) -> Prompt:
    if raw and ids:
        raise InvalidRequestError("--raw and --ids cannot be used together")
    if not ids:
        return RawText(text) if raw else Chat.question(text, image_count, video_count)
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if bad := [word for word in words if not re.fullmatch(r"-?\d{1,18}", word)]:
        raise InvalidRequestError(f"--ids takes comma-separated numbers, not {bad[0]!r}")
    return TokenIds(list(map(int, words)))


def _image(name: str) -> Image:
    if (size := parse_size(name)) and not Path(name).is_file():
        return Image(size=size)
    return as_image(name)


def _plan_videos(names: list[str], model: Model, settings: TokenizeSettings) -> list[PlannedVideo]:
    options = settings.video.video_options
    if not (names or options):
        return []
    variant = VideoVariants(model.checkpoint, options).of({})
    videos = []
    for name in names:
        file = _read_video(name, settings.video_limits)
        with prefix_errors(name):
            video = inspect_video_file(file, settings.limits, settings.video_limits)
            assert video.info is not None
            layout = lay_out_video(video.info, variant, settings.video_limits)
        videos.append(PlannedVideo(video.sha256, layout.plan))
    return videos


def _read_video(name: str, limits: VideoLimits) -> bytes:
    path = Path(name)
    try:
        with prefix_errors(name):  # before it takes that much memory
            check_video_bytes(path.stat().st_size, limits)
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {name}: {error.strerror}") from None


def _summary(placed: PlacedImage) -> str:
    spans = ", ".join(f"{p.length} tokens at {p.offset}" for p in placed.placements)
    return f"{placed.size}, {placed.embedding_count} rows, {spans}"


def _describe(image: PlacedImage) -> dict[str, Any]:
    return {
        "sha256": image.sha256,
        **image.size._asdict(),
        "embedding_count": image.embedding_count,
        "canvas": image.canvas._asdict(),
        "grids": {name: grid._asdict() for name, grid in image.grids.items()},
        "has_more_frames": image.has_more_frames,
        "placements": [
            vars(p) | {"runs": list(map(_describe_run, p.runs))} for p in image.placements
        ],
    }


def _describe_run(run: Run) -> dict[str, Any]:
    return vars(run) | {"position_grid": run.position_grid and run.position_grid._asdict()}
