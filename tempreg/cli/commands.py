"""Derives each command from the signature and the numpydoc docstring of its public function.

Both are read from the source, because importing the function loads MLflow or torch, which takes
seconds. ``--help`` omits the text from "In Python," to the end of its paragraph or entry.
"""

import ast
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, cast

from cyclopts import Parameter

from tempreg.cli.parsing import DataPaths, Switch, command
from tempreg.result import Result, escape_control_characters
from tempreg.settings.base import format_flag
from tempreg.settings.commands import COMMAND_OPTIONS, list_options

EXAMPLES_BY_HEADING = {
    "The main job": (
        "update tickets --data tickets.csv --text text --label team --time date",
        "train tickets --data tickets.csv --text text --label team --time date",
        "deploy tickets --size 6",
        "promote tickets --min-accuracy 0.8",
        "predict tickets --data new.csv --output predictions.csv",
    ),
    "Serving": (
        "serve tickets --port 5001",
        "publish tickets --to http://127.0.0.1:5000 --as tickets_live",
    ),
    "Operations": (
        "status tickets",
        "verify tickets",
        "revoke tickets --periods 2024-03..2024-05 --reason spam",
        "rollback tickets --reason complaints",
    ),
    "Changes": (
        "amend tickets --data late.csv --periods 2024-03",
        "forget tickets --ids ids.txt",
        "relabel tickets --rename billing=payments",
        "rebuild tickets --learner logistic",
        "prune tickets --keep 3 --dry-run",
    ),
    "Without a registered model": (
        "demo --save tickets.csv",
        "backtest --data tickets.csv --text text --label team --time date",
        "attack --data tickets.csv --text text --label team --time date",
        "trust --data tickets.csv --text text --label team --source vendor",
        "certify votes.csv --output certificates.csv",
        "check-device --device cuda",
    ),
}
"""Every command, as the example that its help shows."""

FUNCTION_NAMES = {"certify": "certify_file", "check-device": "check_device"}
"""The function of each command that has a different name."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PYTHON_ONLY_TEXT = re.compile(r"\s+In\s+Python,.*?(?=\n\n|\n[\w, ]+ : |\n\*\*|\Z)", re.S)
_PARAMETER_KINDS: Mapping[str, Any] = {
    "name": inspect.Parameter.POSITIONAL_ONLY,
    "votes": inspect.Parameter.POSITIONAL_ONLY,
    "renames": inspect.Parameter.POSITIONAL_OR_KEYWORD,
}
_FLAGS = {"as_name": "--as", "confirm": "--yes", "everything": "--all", "renames": "--rename"}
"""The flag of each parameter that has a different name."""
_TYPES_BY_PARAMETER: Mapping[str, Any] = {
    "as_name": Annotated[str, Parameter(metavar="NAME")],
    "confirm": Switch,
    "data": DataPaths,
    "periods": tuple[str, ...],
    "promote": bool,
    "reference": Annotated[str, Parameter(metavar="PATH")],
    "renames": Annotated[tuple[str, ...], Parameter(metavar="OLD=NEW")],
    "retire": tuple[str, ...],
    "source": tuple[str, ...],
    "validation": Annotated[str, Parameter(metavar="PATH")],
}
_TYPES_BY_ANNOTATION: Mapping[str, Any] = {"bool": Switch, "int": int, "int | None": int}
"""For the parameters that `_TYPES_BY_PARAMETER` does not list. All others are strings."""

_PROMPT_FORMATTERS: Mapping[str, Callable[[Any], str]] = {
    "forget": lambda erasure: erasure.format_plan(),
    "prune": lambda pruning: f"{pruning.format_risk()} Delete them too?",
}


def create_command(command_name: str, example: str) -> Callable[..., int]:
    """Return a function for cyclopts, which imports the public function only when it is called."""
    function_name = FUNCTION_NAMES.get(command_name, command_name)
    module_name = _read_function_modules()[function_name]

    def call(*arguments: Any, **options: Any) -> Result:
        function = getattr(import_module(f"tempreg.{module_name}"), function_name)
        if command_name == "serve":
            _configure_server_log()
        if command_name in _PROMPT_FORMATTERS and not options.get("confirm") and sys.stdin.isatty():
            options["confirm"] = partial(_ask_confirmation, command_name)
        result: Result = function(*arguments, **options)
        return result

    definition = _read_definition(module_name, function_name)
    groups = COMMAND_OPTIONS.get(command_name, ())
    option_names = {option.name for option in list_options(groups)}
    parameters = [p for p in _read_parameters(definition) if p.name not in option_names]
    names = option_names | {parameter.name for parameter in parameters}
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__doc__ = _format_help(ast.get_docstring(definition) or "", names)
    return command(*groups, example=example)(call)


def _read_definition(module_name: str, function_name: str) -> ast.FunctionDef:
    """Parse a function up to the end of its docstring. Parsing whole modules slows ``--help``."""
    source = (_PACKAGE_DIRECTORY / f"{module_name.replace('.', '/')}.py").read_text("utf-8")
    start = source.index(f"\ndef {function_name}(")
    header, docstring, _ = source[start:].split('"""', 2)
    return cast("ast.FunctionDef", ast.parse(f'{header}"""{docstring}"""').body[0])


@cache
def _read_function_modules() -> dict[str, str]:
    """Return the module of each command's function, relative to the package."""
    stub = ast.parse((_PACKAGE_DIRECTORY / "__init__.pyi").read_bytes())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    public_modules = {alias.name: str(node.module) for node in imports for alias in node.names}
    return public_modules | {"demo": "evaluation.demo"}


def _read_parameters(definition: ast.FunctionDef) -> Iterator[inspect.Parameter]:
    """Yield the named parameters of `definition`, with their command-line types."""
    signature = definition.args
    required_count = len(signature.args) - len(signature.defaults)
    defaults = [*[None] * required_count, *signature.defaults, *signature.kw_defaults]
    for argument, node in zip(signature.args + signature.kwonlyargs, defaults, strict=True):
        name = argument.arg
        annotation = ast.unparse(argument.annotation) if argument.annotation else ""
        cli_type = _TYPES_BY_PARAMETER.get(name) or _TYPES_BY_ANNOTATION.get(annotation, str)
        if name in _FLAGS:
            cli_type = Annotated[cli_type, Parameter(name=_FLAGS[name])]
        default = _read_default(definition, name, node)
        yield inspect.Parameter(
            name,
            _PARAMETER_KINDS.get(name, inspect.Parameter.KEYWORD_ONLY),
            default=default,
            annotation=cli_type | None if default is None else cli_type,
        )


def _read_default(definition: ast.FunctionDef, name: str, node: ast.expr | None) -> Any:
    """Return the default of the parameter `name`. The docstring has a named constant's value."""
    if node is None:
        return inspect.Parameter.empty
    if isinstance(node, ast.Name):
        docstring = ast.get_docstring(definition) or ""
        return ast.literal_eval(re.findall(rf"^{name} : .*default (.+)", docstring, re.M)[0])
    return ast.literal_eval(node)


def _format_help(docstring: str, parameter_names: Iterable[str]) -> str:
    """Remove the Python-only text from `docstring`, and spell parameters as the user types them."""
    text = _PYTHON_ONLY_TEXT.sub("", docstring)
    for name in parameter_names:
        is_positional = _PARAMETER_KINDS.get(name) == inspect.Parameter.POSITIONAL_ONLY
        spelling = name.upper() if is_positional else _FLAGS.get(name, format_flag(name))
        text = text.replace(f"`{name}`", spelling)
    return text.replace("`", "")


def _ask_confirmation(command_name: str, plan: object) -> bool:
    prompt = escape_control_characters(_PROMPT_FORMATTERS[command_name](plan))
    print(prompt, "Type yes to go on: ", sep="\n", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().casefold() == "yes"


def _configure_server_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("tempreg")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
