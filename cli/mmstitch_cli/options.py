"""Gives a command one flag for each field of its settings."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from mmstitch.settings import Settings, flag, variable
from mmstitch_cli.switches import SWITCH_METAVAR


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, a Settings, with flags. A flag beats its variable."""
    first, *own = inspect.signature(command).parameters.values()
    kind: type[Settings] = first.annotation

    @wraps(command)
    def run(**arguments: Any) -> None:
        flags = {name: arguments.pop(name) for name in kind.flat_fields()}
        if "model" in flags:
            flags["model"] = _last_model(flags["model"] or [])
        settings = kind.load(**{name: value for name, value in flags.items() if value is not None})
        command(settings, **arguments)

    flags = [_parameter(name, field) for name, field in kind.flat_fields().items()]
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run


def _last_model(models: list[str]) -> str | None:
    """Someone who gives two expects both to be served, so say that one is."""
    if len(models) > 1:
        typer.echo(
            f"warning: --model is given {len(models)} times, but a command takes one "
            f"model: using the last, {models[-1]}, and not {', '.join(models[:-1])}",
            err=True,
        )
    return models[-1] if models else None


def as_environment(settings: Settings) -> dict[str, str]:
    """For a child process. Unlike its arguments, other users cannot read these."""
    return {variable(name): as_text(value) for name, value in settings.flat_values()}


def as_text(value: Any) -> str:
    match value:
        case None:
            return ""
        case SecretStr():
            return value.get_secret_value()
        case dict():
            return ",".join(f"{name}={text}" for name, text in value.items())
        case list():
            return ",".join(value)
    return str(value)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    # Every flag is text here. The settings class parses it, as it does the variable.
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if field.is_required():
        note = "  [required]"
    else:
        note = f"  [default: {default}]" if (default := as_text(field.default)) else ""
    metavar = SWITCH_METAVAR if field.annotation is bool else "|".join(choices) or "VALUE"
    option = typer.Option(flag(name), help=f"{field.description}{note}", metavar=metavar)
    annotation: Any = Annotated[str | None, option]
    if name == "model":  # every use of the flag, for `_last_model`
        annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
