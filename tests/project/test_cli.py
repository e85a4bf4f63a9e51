"""Each command's parameters and help are derived from its public function."""

import inspect
import re
import shlex
from importlib import import_module

import pytest

import tempreg
from tempreg.cli import build_app, main
from tempreg.cli.commands import FUNCTION_NAMES

COMMANDS = [name for name in build_app() if not name.startswith("-")]


def get_function(command):
    module = import_module("tempreg.evaluation.demo") if command == "demo" else tempreg
    return getattr(module, FUNCTION_NAMES.get(command, command))


def read_help(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main([command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_starts_with_example_that_parses(command, capsys, monkeypatch):
    opening = read_help(command, capsys, monkeypatch).partition("--json")[0]
    example = shlex.split(re.search(r"For example: +tempreg (.*)", opening)[1])
    assert example[0] == command
    build_app(command).parse_args(example, exit_on_error=False)
    assert all(opening.count(word) > 1 for word in example if word.startswith("--"))
    assert "--time-format" not in opening


@pytest.mark.parametrize("command", COMMANDS)
def test_help_omits_python_only_text(command, capsys, monkeypatch):
    text = read_help(command, capsys, monkeypatch)
    assert not re.findall(r"In Python,|DataFrame|>>>|`|\bWith (?:True|False)\b", text)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_default_and_help_of_each_function_parameter(command):
    app = build_app(command)[command]
    arguments = app.assemble_argument_collection(parse_docstring=True)
    assert [argument.name for argument in arguments if not argument.parameter.help] == []
    defaults = {argument.field_info.name: argument.field_info.default for argument in arguments}
    for name, parameter in inspect.signature(get_function(command)).parameters.items():
        if parameter.kind != parameter.VAR_KEYWORD:
            assert defaults[name] == parameter.default, name


@pytest.mark.parametrize(
    ("line", "expected_arguments", "expected_options"),
    [
        ("status m --all", ("m",), {"everything": True}),
        ("publish m --as n --version 3", ("m",), {"as_name": "n", "version": "3"}),
        ("rollback m --to 3", ("m",), {"to": 3}),
        ("prune m --keep 2 --yes", ("m",), {"keep": 2, "confirm": True}),
        ("update m --data a b --no-promote", ("m",), {"data": ["a", "b"], "promote": False}),
        ("relabel m a=b --retire c --retire d", ("m", ("a=b",)), {"retire": ("c", "d")}),
        ("relabel m --rename a=b --rename c=d", ("m", ("a=b", "c=d")), {}),
        ("certify v.csv --labels a,b", ("v.csv",), {"labels": ["a", "b"]}),
    ],
)
def test_command_line_binds_function_parameters(line, expected_arguments, expected_options):
    tokens = line.split()
    _, bound, _ = build_app(tokens[0]).parse_args(tokens, exit_on_error=False)
    assert bound.args == expected_arguments
    assert bound.kwargs == expected_options
