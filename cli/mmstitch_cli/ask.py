"""`mmstitch ask`."""

import re
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mmstitch import Image, Sampling, Summary, Video
from mmstitch.media.intake import prefix_errors
from mmstitch.settings import ClientSettings, Limits, VideoLimits
from mmstitch.types.prompt import parse_sha256
from mmstitch.types.results import Timings
from mmstitch_cli.clients import connect
from mmstitch_cli.media_urls import is_data_url, is_http_url, read_url

_File = TypeVar("_File", Image, Video)

_STAGES = ("inspect", "tokenize", "encode", "generate", "cache", "decode", "queue", "tower")


def ask(
    settings: ClientSettings,
    question: Annotated[str, typer.Argument(help="One user turn, after the images and videos.")],
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE|URL|HASH", help="An image.")
    ] = None,
    video: Annotated[
        list[str] | None, typer.Option(metavar="FILE|URL|HASH", help="A video.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in the answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the checkpoint's.")
    ] = None,
) -> None:
    """Ask a running gateway a question. Timings and cache results go to standard error."""
    image_names, video_names = image or [], video or []
    images = [_resolve(name, Image, Limits().max_image_bytes) for name in image_names]
    videos = [_resolve(name, Video, VideoLimits().max_video_bytes) for name in video_names]
    sampling = Sampling(max_tokens, temperature)
    with connect(settings) as client:
        for event in client.stream(question, images, sampling, videos=videos):
            if isinstance(event, Summary):
                print(flush=True)
                _report(event, image_names + video_names)
            else:
                print(event.text, end="", flush=True)


def _resolve(name: str, kind: type[_File], max_bytes: int) -> _File | str:
    """A URL's file, or a cached file's hash. A path stays as it is, for the client to read."""
    if is_data_url(name) or is_http_url(name):
        with prefix_errors(_label(name)):
            return kind(read_url(name, max_bytes))
    as_hash = re.fullmatch(r"sha256:(.{0,99})|([0-9a-f]{64})", name.strip(), re.IGNORECASE)
    if as_hash and not Path(name).is_file():
        return kind(sha256=parse_sha256(as_hash[1] or as_hash[2] or ""))
    return name


def _label(name: str) -> str:
    return f"{name[:32]}..." if is_data_url(name) else name


def _report(summary: Summary, names: list[str]) -> None:
    for name, image in zip(names, summary.images + summary.videos, strict=True):
        pieces = f"{image.pieces_encoded} of {image.pieces} pieces encoded"
        stages = _stages(image.timings_ms)
        typer.echo(f"{_label(name)}: cache {image.tier}, {pieces} ({stages})", err=True)
    tokens = f"{summary.prompt_tokens} prompt tokens, {summary.completion_tokens} generated"
    typer.echo(f"{tokens} ({_stages(summary.timings_ms)})", err=True)


def _stages(timings: Timings) -> str:
    return ", ".join(f"{stage} {timings[stage]:.1f} ms" for stage in _STAGES if stage in timings)
