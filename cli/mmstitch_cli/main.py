"""The commands, and the one place where a failure becomes a line and an exit status."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

import mmstitch
from mmstitch.errors import MmstitchError
from mmstitch_cli import ask, cache, embed, prune, serve, tokenize, up
from mmstitch_cli.bench.command import bench
from mmstitch_cli.children import ERROR_PREFIX
from mmstitch_cli.compare.command import compare
from mmstitch_cli.options import with_settings
from mmstitch_cli.switches import CommandWithSwitches
from mmstitch_cli.warm.command import warm

app = typer.Typer(
    help="Tokenize, encode once, and stitch: the front half of vision-language model serving.",
    epilog="A flag such as --redis-url may also be set as MMSTITCH_REDIS_URL.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
services = typer.Typer(help="Run one service.", no_args_is_help=True)
administration = typer.Typer(help="Inspect the cache, or remove from it.", no_args_is_help=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mmstitch {mmstitch.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    pass


def _failing_with_2(command: Callable[..., None]) -> Callable[..., None]:
    """For a command whose status 1 is a result, as that of `diff` is."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except MmstitchError as error:
            typer.echo(_error_line(error), err=True)
            raise typer.Exit(2) from None

    return run


def _error_line(error: MmstitchError) -> str:
    return ERROR_PREFIX + " ".join(str(error).split())


app.command(cls=CommandWithSwitches)(with_settings(up.up))
app.add_typer(services, name="serve")
for service in (serve.tokenizer, serve.encoder, serve.gateway):
    services.command(cls=CommandWithSwitches)(with_settings(service))
for command in (tokenize.tokenize, embed.embed, ask.ask, warm, bench):
    app.command(cls=CommandWithSwitches)(with_settings(command))
app.command(cls=CommandWithSwitches)(_failing_with_2(with_settings(compare)))
app.add_typer(administration, name="cache")
for action in (cache.stats, cache.has, cache.rm, prune.prune):
    administration.command(cls=CommandWithSwitches)(with_settings(action))


def main() -> None:
    # transformers would warn that torch is absent, which is how the base install is meant to be.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="mmstitch")
    except MmstitchError as error:
        sys.exit(_error_line(error))
