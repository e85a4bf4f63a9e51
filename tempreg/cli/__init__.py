"""The command line. It parses arguments, calls a public function and prints the result."""

import sys
from collections.abc import Sequence

from cyclopts import App, Group

from tempreg.cli.commands import EXAMPLES_BY_HEADING, create_command
from tempreg.cli.parsing import create_application
from tempreg.cli.process import run_application

_INTRODUCTION = """Retraining on untrusted data, with proof.

To see the idea:  tempreg demo --save tickets.csv

To train a model:  tempreg update tickets --data tickets.csv --text text --label team --time date
"""


def build_app(command_name: str = "") -> App:
    """Return the application. If `command_name` is a command, only that one is built."""
    app = create_application("tempreg", _INTRODUCTION)
    commands = {
        example.split()[0]: (example, group)
        for group in map(Group.create_ordered, EXAMPLES_BY_HEADING)
        for example in EXAMPLES_BY_HEADING[group.name]
    }
    for index, name in enumerate([command_name] if command_name in commands else commands):
        example, group = commands[name]
        app.command(create_command(name, example), name=name, group=group, sort_key=index)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    tokens = sys.argv[1:] if arguments is None else arguments
    return run_application(build_app(*tokens[:1]), arguments)
