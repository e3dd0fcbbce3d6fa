"""Lets a setting that is on or off stand alone: `--store-live-traffic` means `... true`."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from typer.core import TyperCommand

SWITCH_METAVAR = "[true|false]"


class CommandWithSwitches(TyperCommand):
    """A switch takes the next argument only if that is a word such as `false`, `no` or `0`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {param.opts[0] for param in self.params if param.metavar == SWITCH_METAVAR}
        end_of_flags = args.index("--") if "--" in args else len(args)
        completed = list(args)
        for index, argument in enumerate(args[:end_of_flags]):
            if argument not in switches:
                continue
            has_value = index + 1 < len(args) and _is_boolean(args[index + 1])
            if not has_value:
                completed[index] = f"{argument}=true"
        return super().parse_args(ctx, completed)


def _is_boolean(word: str) -> bool:
    try:
        TypeAdapter(bool).validate_python(word)
    except ValidationError:
        return False
    return True
