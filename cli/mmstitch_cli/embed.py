"""`mmstitch embed`."""

from pathlib import Path
from typing import Annotated

import typer

from mmstitch.client.inputs import as_image
from mmstitch.errors import SetupError
from mmstitch.models.model import Model
from mmstitch.runtime.inspector import inspect_files
from mmstitch.settings import EmbedSettings
from mmstitch_cli.extras import require_extra


def embed(
    settings: EmbedSettings,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="Image files.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
) -> None:
    """Write each image's embedding as the tensors "0", "1", ... Needs no servers."""
    require_extra("encoder")
    if not out.parent.is_dir():
        raise SetupError(f"cannot write {out}: there is no folder {out.parent}")
    # `--out *.png`, with the output's name forgotten, would overwrite the first picture.
    if out.is_dir() or (out.exists() and out.suffix != ".safetensors"):
        raise SetupError(f"will not overwrite {out}: it is not a .safetensors file")
    inspected = inspect_files([as_image(name) for name in images], settings.limits, images)
    named = list(zip(images, inspected, strict=True))
    model = Model.open(settings.checkpoint)

    from mmstitch_encoder.files import embed_to_file

    embed_to_file(model, settings.pipeline, named, out)
    typer.echo(f"wrote {len(named)} embedding(s) to {out}", err=True)
