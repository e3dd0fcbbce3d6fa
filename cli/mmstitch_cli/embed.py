"""`mmstitch embed`."""

from pathlib import Path
from typing import Annotated

import typer

from mmstitch.client.inputs import as_file
from mmstitch.errors import SetupError
from mmstitch.media.intake import InspectedFile, prefix_errors
from mmstitch.models.model import Model
from mmstitch.runtime.inspector import inspect_files
from mmstitch.runtime.video_inspector import inspect_video_file
from mmstitch.settings import EmbedSettings
from mmstitch.types.prompt import Image
from mmstitch_cli.extras import require_extra


def embed(
    settings: EmbedSettings,
    images: Annotated[list[str], typer.Argument(metavar="FILE...", help="Image and video files.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
) -> None:
    """Write each file's embedding as the tensors "0", "1", ... Needs no servers."""
    require_extra("encoder")
    if not out.parent.is_dir():
        raise SetupError(f"cannot write {out}: there is no folder {out.parent}")
    # `--out *.png`, with the output's name forgotten, would overwrite the first picture.
    if out.is_dir() or (out.exists() and out.suffix != ".safetensors"):
        raise SetupError(f"will not overwrite {out}: it is not a .safetensors file")
    named = list(zip(images, _inspect(images, settings), strict=True))
    model = Model.open(settings.checkpoint)

    from mmstitch_encoder.files import embed_to_file

    embed_to_file(model, settings, named, out)
    typer.echo(f"wrote {len(named)} embedding(s) to {out}", err=True)


def _inspect(names: list[str], settings: EmbedSettings) -> list[InspectedFile]:
    files = [(name, as_file(name)) for name in names]
    images = [file for _, file in files if isinstance(file, Image)]
    image_names = [name for name, file in files if isinstance(file, Image)]
    inspected_images = iter(inspect_files(images, settings.limits, image_names))
    inspected: list[InspectedFile] = []
    for name, file in files:
        if isinstance(file, Image):
            inspected.append(next(inspected_images))
            continue
        with prefix_errors(name):
            data = file.data or b""
            inspected.append(inspect_video_file(data, settings.limits, settings.video_limits))
    return inspected
