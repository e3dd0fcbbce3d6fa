"""`mmstitch ask`."""

from typing import Annotated

import typer

from mmstitch import Sampling, Summary
from mmstitch.settings import ClientSettings
from mmstitch.types.results import Timings
from mmstitch_cli.clients import connect

_STAGES = ("inspect", "tokenize", "encode", "generate", "cache", "decode", "queue", "tower")


def ask(
    settings: ClientSettings,
    question: Annotated[str, typer.Argument(help="One user turn, after the images and videos.")],
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="An image.")] = None,
    video: Annotated[list[str] | None, typer.Option(metavar="FILE", help="A video.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens in the answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the checkpoint's.")
    ] = None,
) -> None:
    """Ask a running gateway a question. Timings and cache results go to standard error."""
    images = image or []
    videos = video or []
    sampling = Sampling(max_tokens, temperature)
    with connect(settings) as client:
        for event in client.stream(question, images, sampling, videos=videos):
            if isinstance(event, Summary):
                print(flush=True)
                _report(event, images + videos)
            else:
                print(event.text, end="", flush=True)


def _report(summary: Summary, names: list[str]) -> None:
    for name, image in zip(names, summary.images + summary.videos, strict=True):
        pieces = f"{image.pieces_encoded} of {image.pieces} pieces encoded"
        typer.echo(f"{name}: cache {image.tier}, {pieces} ({_stages(image.timings_ms)})", err=True)
    tokens = f"{summary.prompt_tokens} prompt tokens, {summary.completion_tokens} generated"
    typer.echo(f"{tokens} ({_stages(summary.timings_ms)})", err=True)


def _stages(timings: Timings) -> str:
    return ", ".join(f"{stage} {timings[stage]:.1f} ms" for stage in _STAGES if stage in timings)
