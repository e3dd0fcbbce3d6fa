"""The command's flags."""

from typing import Annotated

import typer

from mmstitch.errors import SetupError
from mmstitch.settings import BenchSettings
from mmstitch_cli.units import parse_size

_MAX_JPEG_SIDE = 65500


def bench(
    settings: BenchSettings,
    requests: Annotated[
        int, typer.Option(min=1, help="How many to send, each with one image.")
    ] = 100,
    repeat_share: Annotated[
        float, typer.Option(help="The share, from 0 to 1, whose image the cache has seen.")
    ] = 0.5,
    image_size: Annotated[
        str, typer.Option(metavar="WxH", help="The size of the generated photos.")
    ] = "1280x720",
    max_tokens: Annotated[
        int, typer.Option(min=0, help="Most tokens in an answer. 0 stops at the embedding.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Load a running gateway, and print its throughput, latency and hit rate."""
    from mmstitch_cli.bench.load import LoadPlan, run

    if not 0 <= repeat_share <= 1:
        raise SetupError(f"--repeat-share is from 0 to 1, not {repeat_share:g}")
    size = parse_size(image_size)
    if not size or min(size) < 1 or max(size) > _MAX_JPEG_SIDE:
        raise SetupError(
            f"--image-size is WxH, with sides from 1 to {_MAX_JPEG_SIDE}, not {image_size!r}"
        )
    plan = LoadPlan(
        requests=requests,
        concurrency=settings.concurrency,
        repeat_share=repeat_share,
        size=size,
        max_tokens=max_tokens,
    )
    run(settings.client, plan, as_json)
