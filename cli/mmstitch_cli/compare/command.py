"""The command's flags."""

from typing import Annotated

import typer

from mmstitch.errors import SetupError
from mmstitch_cli.compare.settings import CompareSettings


def compare(
    settings: CompareSettings,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE]",
            help="Chat requests as JSON lines, plain or in OpenAI's batch form; - for standard "
            "input. Without it, built-in probes.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help="Send only the first so many. Repeats are counted in all."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Most tokens in an answer.")] = 32,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="The drift in log-probability that counts as rounding. "
            "Default: 0.15 for bfloat16, else 0.08."
        ),
    ] = None,
    samples: Annotated[
        int, typer.Option(min=0, help="How many requests of each kind to time. 0 times none.")
    ] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check that a gateway answers as a stock vLLM does, and whether it is faster.

    Exits with 0 if they agree, 1 if they differ, and 2 if it could not tell.
    """
    from mmstitch_cli.compare.run import ComparePlan, run

    if tolerance is not None and not tolerance >= 0:
        raise SetupError(f"--tolerance is 0 or more, not {tolerance:g}")
    plan = ComparePlan(
        file=file, limit=limit, max_tokens=max_tokens, tolerance=tolerance, samples=samples
    )
    raise typer.Exit(run(settings, plan, as_json))
