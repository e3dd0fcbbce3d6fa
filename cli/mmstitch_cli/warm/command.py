"""The flags of `mmstitch warm`."""

from pathlib import Path
from typing import Annotated

import typer

from mmstitch.errors import SetupError
from mmstitch.settings import WarmSettings


def warm(
    settings: WarmSettings,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="Files, folders, globs, URLs, s3:// prefixes, tar and zip archives, Parquet, and "
            "lists of those as text, CSV or JSON. - is a list on standard input.",
        ),
    ],
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep a JSON line for each source. A rerun reads it."),
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Take one of N shares. Count from 0 or from 1.")
    ] = "1/1",
    column: Annotated[
        str | None, typer.Option(metavar="NAME|N", help="The lists' column or field to read.")
    ] = None,
    keep_column: Annotated[
        str | None,
        typer.Option(metavar="NAME|N", help="A column to copy into the report, as `id`."),
    ] = None,
    encoding: Annotated[
        str, typer.Option(help="The lists' encoding, if they have no byte order mark.")
    ] = "utf-8",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what is missing, and the room it needs.")
    ] = False,
    allow_eviction: Annotated[
        bool, typer.Option("--allow-eviction", help="Go on when Redis must evict other entries.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Encode images and videos into the cache ahead of requests. Known ones are not uploaded."""
    from mmstitch_cli.warm.names import Columns
    from mmstitch_cli.warm.run import WarmOptions, run

    if keep_column and not report:
        raise SetupError("--keep-column copies a column into the report, so it needs --report")
    options = WarmOptions(
        sources=sources,
        report=report,
        shard=shard,
        columns=Columns(source=column, kept=keep_column),
        encoding=encoding,
        dry_run=dry_run,
        allow_eviction=allow_eviction,
    )
    run(settings, options, as_json)
