"""The option groups of each command, and their descriptions for --help, docstrings and docs.

To add an option, add a field to its group and run ``python -m tests.project.generate``.
A new group must also be listed in `COMMAND_OPTIONS`.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from tempreg.settings.base import Settings, TextOrNumber, check_option_names
from tempreg.settings.dataset import DatasetSchema, DecodingOptions, InputOptions, ParseOptions
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.evaluation import (
    AttackOptions,
    AttackPeriodOptions,
    BacktestGrid,
    BacktestPeriodOptions,
    CertifyOptions,
    DeviceCheckOptions,
    TrustOptions,
)
from tempreg.settings.filter import FilterOptions
from tempreg.settings.gate import GateOptions, PromotionOptions
from tempreg.settings.learner import LearnerOptions
from tempreg.settings.prediction import AliasOptions, PredictOptions, ServeOptions
from tempreg.settings.recipe import (
    LateRowOptions,
    PackagingOptions,
    PeriodRangeOptions,
    Recipe,
    TrainingOptions,
    VotingOptions,
)
from tempreg.settings.runtime import RuntimeOptions

COMMAND_OPTIONS: Mapping[str, tuple[type[Settings], ...]] = {
    "update": (
        Recipe,
        VotingOptions,
        PeriodRangeOptions,
        LateRowOptions,
        PackagingOptions,
        GateOptions,
        PromotionOptions,
        RuntimeOptions,
    ),
    "train": (Recipe, VotingOptions, PeriodRangeOptions, LateRowOptions, RuntimeOptions),
    "deploy": (VotingOptions, PackagingOptions, RuntimeOptions),
    "promote": (DecodingOptions, GateOptions, PromotionOptions, RuntimeOptions),
    "predict": (InputOptions, PredictOptions, RuntimeOptions),
    "serve": (ServeOptions, RuntimeOptions),
    "publish": (AliasOptions,),
    "verify": (RuntimeOptions,),
    "revoke": (DecodingOptions, RuntimeOptions),
    "amend": (ParseOptions, PromotionOptions, RuntimeOptions),
    "forget": (DecodingOptions, PromotionOptions, RuntimeOptions),
    "relabel": (PromotionOptions, RuntimeOptions),
    "rebuild": (TrainingOptions, VotingOptions, ParseOptions, PromotionOptions, RuntimeOptions),
    "demo": (AttackPeriodOptions, DatasetSchema, EncoderOptions, RuntimeOptions),
    "backtest": (BacktestGrid, BacktestPeriodOptions, Recipe, RuntimeOptions),
    "attack": (AttackOptions, AttackPeriodOptions, VotingOptions, Recipe, RuntimeOptions),
    "trust": (TrustOptions, RuntimeOptions),
    "certify": (CertifyOptions,),
    "check-device": (DeviceCheckOptions, RuntimeOptions),
    # These exist only in Python.
    "load": (RuntimeOptions,),
    "Predictor.predict": (PredictOptions,),
    "discrepancy_matrix": (FilterOptions, EncoderOptions, RuntimeOptions),
}

SIGNATURE_OPTIONS = ("text", "features", "label", "time")
"""The options that a function names in its signature. The rest arrive as ``**options``."""

_LISTED_LAST = (
    EncoderOptions,
    LearnerOptions,
    FilterOptions,
    ParseOptions,
    InputOptions,
    DecodingOptions,
    RuntimeOptions,
)


def validate_options(
    command: str, options: Mapping[str, Any], **signature_options: Any
) -> dict[str, Any]:
    """Check that `command` has each of `options`, and add the `signature_options` that are set."""
    check_option_names(options, *COMMAND_OPTIONS[command])
    explicit = {name: value for name, value in signature_options.items() if value is not None}
    return {**explicit, **options}


@dataclass(frozen=True)
class Option:
    """A field of an option group."""

    name: str
    field: FieldInfo
    owner: type[Settings]
    """The class that first defines it."""

    @property
    def heading(self) -> str:
        """The heading in --help and the manual: the first line of its owner's docstring."""
        return str(self.owner.__doc__).partition("\n")[0].rstrip(".")

    @property
    def type_hint(self) -> str:
        """The type of the values that a Python caller may give, as source code."""
        return _format_type_hint(self.field.annotation)

    @property
    def default(self) -> str | None:
        """The default as a command line writes it, or None if there is no fixed value."""
        value = None if self.field.is_required() else self.field.default
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        return None if text in (None, "") else str(text)

    @property
    def help_text(self) -> str:
        """Its description, with the valid values of a `Literal`."""
        annotation = self.field.annotation
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        return f"{self.field.description}" + (f" One of {', '.join(choices)}." if choices else "")


def list_options(groups: Sequence[type[Settings]]) -> list[Option]:
    """List each option of `groups` once. Those of the rarely used `_LISTED_LAST` come last."""
    options: dict[str, Option] = {}
    for group in groups:
        for owner in reversed(group.__mro__):
            for name in owner.model_fields if issubclass(owner, Settings) else ():
                options.setdefault(name, Option(name, group.model_fields[name], owner))
    ranks = {owner: index for index, owner in enumerate(_LISTED_LAST)}
    return sorted(options.values(), key=lambda option: ranks.get(option.owner, -1))


def document_options[F: Callable[..., Any]](command: str) -> Callable[[F], F]:
    """Add the options of `command` to a function's docstring, ahead of its examples."""

    def decorate(function: F) -> F:
        lines = ["Other Parameters", "----------------"]
        for option in list_options(COMMAND_OPTIONS[command]):
            default = "optional" if option.default is None else f"default {option.field.default!r}"
            lines.append(f"{option.name} : {option.type_hint}, {default}")
            lines += (f"    {line}" for line in textwrap.wrap(str(option.field.description), 88))
        text, heading, examples = inspect.cleandoc(function.__doc__ or "").partition("Examples\n")
        function.__doc__ = "\n".join([text.rstrip(), "", *lines, "", heading + examples])
        return function

    return decorate


def _format_type_hint(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation == TextOrNumber:
        return "str | int"
    if origin is Annotated:
        return _format_type_hint(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(
            _format_type_hint(argument) for argument in arguments if argument is not NoneType
        )
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is tuple:
        return f"{_format_type_hint(arguments[0])} | Iterable[{_format_type_hint(arguments[0])}]"
    if annotation is Path:
        return "str | Path"
    return str(annotation.__name__) if annotation in (str, int, float, bool) else "Any"
