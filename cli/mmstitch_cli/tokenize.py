"""`mmstitch tokenize`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from mmstitch.client.inputs import as_image
from mmstitch.errors import InvalidRequestError
from mmstitch.models.model import Model
from mmstitch.runtime.inspector import inspect_files
from mmstitch.settings import TokenizeSettings
from mmstitch.types.prompt import Chat, Image, Prompt, RawText, TokenIds
from mmstitch.types.results import PlacedImage, Run
from mmstitch_cli.units import parse_size


def tokenize(
    settings: TokenizeSettings,
    prompt: Annotated[str, typer.Argument(help="One user turn, after the images.")],
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE|WxH", help="An image, or a size that stands for one."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="PROMPT is text in the model's own format.")
    ] = False,
    ids: Annotated[
        bool, typer.Option("--ids", help="PROMPT is comma-separated token IDs.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the IDs and the images' layout as JSON.")
    ] = False,
) -> None:
    """Print a prompt's token IDs. Needs no servers and no weights."""
    from mmstitch_tokenizer.tokenizer import PromptTokenizer

    names = image or []
    parsed = _prompt(prompt, len(names), raw, ids)
    images = inspect_files([_image(name) for name in names], settings.limits, names)
    tokenizer = PromptTokenizer(Model.open(settings.checkpoint), settings.limits, settings.text)
    result = tokenizer.tokenize(parsed, images)
    if as_json:
        print(json.dumps(vars(result) | {"images": list(map(_describe, result.images))}))
        return
    print(",".join(map(str, result.token_ids)))
    for name, placed in zip(names, result.images, strict=True):
        spans = ", ".join(f"{p.length} tokens at {p.offset}" for p in placed.placements)
        typer.echo(f"{name}: {placed.size}, {placed.embedding_count} rows, {spans}", err=True)
    typer.echo(f"{len(result.token_ids)} tokens", err=True)


def _prompt(text: str, image_count: int, raw: bool, ids: bool) -> Prompt:
    if raw and ids:
        raise InvalidRequestError("--raw and --ids cannot be used together")
    if not ids:
        return RawText(text) if raw else Chat.question(text, image_count)
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if bad := [word for word in words if not re.fullmatch(r"-?\d{1,18}", word)]:
        raise InvalidRequestError(f"--ids takes comma-separated numbers, not {bad[0]!r}")
    return TokenIds(list(map(int, words)))


def _image(name: str) -> Image:
    if (size := parse_size(name)) and not Path(name).is_file():
        return Image(size=size)
    return as_image(name)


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
