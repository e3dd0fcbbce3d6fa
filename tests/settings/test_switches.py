"""A setting that is on or off may stand alone on the command line."""

import pytest
import typer
from typer.testing import CliRunner

from mmstitch.settings import Settings
from mmstitch_cli.options import with_settings
from mmstitch_cli.switches import CommandWithSwitches


class Example(Settings):
    loud: bool = False
    name: str = "none"


def example(settings: Example, prompt: str = typer.Argument("empty")):
    print(settings.loud, settings.name, prompt)


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("", "False none empty"),
        ("--loud", "True none empty"),
        ("--loud --name a", "True a empty"),
        ("--loud hello", "True none hello"),
        ("--loud true", "True none empty"),
        ("--loud False hello", "False none hello"),
        ("--loud 0", "False none empty"),
        ("--loud=off", "False none empty"),
        ("-- --loud", "False none --loud"),
    ],
)
def test_a_switch_takes_the_next_word_only_if_it_means_yes_or_no(arguments, printed):
    app = typer.Typer()
    app.command(cls=CommandWithSwitches)(with_settings(example))
    assert CliRunner().invoke(app, arguments.split()).output == printed + "\n"
