"""Converts a function and its option groups into a cyclopts command."""

import csv
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from cyclopts import App, Group, Parameter, Token

from tempreg.cli.process import REFUSED_EXIT_CODE
from tempreg.errors import InputError
from tempreg.progress import show_progress
from tempreg.result import Result
from tempreg.settings.base import Settings, format_flag
from tempreg.settings.commands import Option, list_options

DataPaths = Annotated[list[str], Parameter(consume_multiple=True, metavar="PATH")]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]

_JSON = Annotated[Switch, Parameter(help="Print the result as one JSON object.")]
_FIRST_RUN_FLAGS = ("--features", "--period", "--size")
"""Listed first, with the options of the example, by the commands whose example has --text."""
_Parameters = list[inspect.Parameter]


def create_application(name: str, description: str) -> App:
    """Return an application for `run_application`."""
    return App(
        name=name,
        help=description,
        help_format="plaintext",
        default_parameter=Parameter(negative_iterable=(), json_list=False),
        result_action="return_value",
    )


def command(
    *groups: type[Settings], example: str = ""
) -> Callable[[Callable[..., Result]], Callable[..., int]]:
    """Add an option for each field of `groups` to a function, and print its result.

    Only explicit options reach its ``**options``, as strings. The function validates them, so the
    command line and Python accept the same values and raise the same errors.
    The help starts with `example`, a command line without the program's name, and its options.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., int]:
        def call(*arguments: Any, json: bool = False, **options: Any) -> int:
            if options.get("query"):
                options["query"] = _resolve_query(options["query"])
            with show_progress():
                result = function(*arguments, **options)
            print(result.model_dump_json() if json else result)
            return 0 if result.ok else REFUSED_EXIT_CODE

        declared = inspect.signature(function).parameters.values()
        named = [p for p in declared if p.kind != p.VAR_KEYWORD]
        leading = [p for p in named if p.default is p.empty or p.kind != p.KEYWORD_ONLY]
        trailing = [p for p in named if p not in leading]
        common_options, other_options = _create_option_parameters(groups, example)
        json_switch = _create_keyword_parameter("json", _JSON, False)
        parameters = [*leading, *common_options, *trailing, json_switch, *other_options]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        summary, _, details = inspect.cleandoc(function.__doc__ or "").partition("\n\n")
        paragraphs = (summary, example and f"For example:  tempreg {example}", details)
        call.__doc__ = "\n\n".join(filter(None, paragraphs))
        return call

    return decorate


def _resolve_query(argument: str) -> str:
    """Return the statement that --query gives: `argument`, or for ``@FILE`` that file's text."""
    if not argument.startswith("@"):
        return argument
    try:
        return Path(argument[1:]).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"--query {argument}: cannot read it as a UTF-8 file: {error}.") from None


def _create_option_parameters(
    groups: Sequence[type[Settings]], example: str
) -> tuple[_Parameters, _Parameters]:
    """Return the options that a first run needs, and the others under their headings."""
    options = list_options(groups)
    headings = {option.heading: Group.create_ordered(option.heading) for option in options}
    common_flags = set(example.split())
    if "--text" in common_flags:
        common_flags.update(_FIRST_RUN_FLAGS)
    common = [option for option in options if format_flag(option.name) in common_flags]
    others = [option for option in options if option not in common]
    return (
        [_create_option_parameter(option, None) for option in common],
        [_create_option_parameter(option, headings[option.heading]) for option in others],
    )


def _create_option_parameter(option: Option, heading: Group | None) -> inspect.Parameter:
    types = set(_list_outer_types(option.field.annotation))
    parameter = Parameter(
        help=option.help_text,
        required=option.field.is_required(),
        show_default=False if option.default is None or bool in types else option.default,
        converter=_parse_csv_items if tuple in types else None,
        metavar="A,B" if tuple in types else "N" if types <= {int, float, NoneType} else "TEXT",
    )
    cli_type = list[str] if tuple in types else bool if bool in types else str
    grouping = Parameter(group=heading) if heading else Parameter()
    return _create_keyword_parameter(
        option.name, Annotated[cli_type | None, parameter, grouping], None
    )


def _list_outer_types(annotation: Any) -> Iterator[Any]:
    """Yield the outermost types that an annotation allows."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _list_outer_types(argument)
    else:
        yield origin or annotation


def _create_keyword_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, annotation=annotation, default=default)


def _parse_csv_items(_: Any, tokens: Sequence[Token]) -> list[str]:
    lines = csv.reader((token.value for token in tokens), skipinitialspace=True)
    return [item for line in lines for item in line]
