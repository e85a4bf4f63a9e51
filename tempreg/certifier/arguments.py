"""Validation of the kernels' arguments, and of TEMPREG_SIMD on import. Both raise InputError."""

import operator
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import _tempreg
import numpy as np
from numpy.typing import NDArray

from tempreg.errors import InputError


def call_kernel[*Arguments](kernel: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
    """Call `kernel`, which validates array values as it reads them and raises ValueError."""
    try:
        kernel(*arguments)
    except ValueError as error:
        raise InputError(str(error)) from None


def validate_integer(name: str, value: Any, minimum: int, maximum: int = sys.maxsize) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum`."""
    try:
        number = operator.index(value)
        if minimum <= number <= maximum:
            return number
    except TypeError:
        pass
    bounds = (
        f"of at least {minimum}" if maximum == sys.maxsize else f"from {minimum} to {maximum:,}"
    )
    raise InputError(f"{name} is {value!r}. Give an integer {bounds}.")


def validate_class_count(n_classes: int | None) -> int | None:
    """Validate the number of declared labels. With only one, no attack could succeed."""
    if n_classes is None:
        return None
    return validate_integer("n_classes", n_classes, 2, _tempreg.MAX_LABEL)


def validate_thread_count(threads: int | None) -> int:
    """Validate `threads`. None becomes 0, for which the kernels use every allowed core."""
    return 0 if threads is None else validate_integer("threads", threads, 1)


def as_array(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as an array, without a copy if it already is one."""
    if type(values) is np.ndarray:
        return values
    if np.ma.is_masked(values):
        raise InputError(f"The {name} have masked entries. Replace them with .filled().")
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The {name} cannot be converted to an array: {cause}") from None


class Timeline(NamedTuple):
    """The mapping of heads to periods and source groups, in the kernels' field order."""

    period_count: int
    group_count: int
    coverage: int
    lag: int
    lost_group_count: int


def build_timeline(
    head_count: int,
    coverage: int,
    lag: int,
    *,
    groups: int | None,
    lost_argument: tuple[str, int],
    is_filtered: bool,
) -> Timeline:
    """Validate the arguments. `lost_argument` is the name and value of the lost-source count."""
    name, value = lost_argument
    lost_group_count = validate_integer(name, value, 0)
    if groups is None and lost_group_count:
        raise InputError(
            f"{name} is {lost_group_count}, but without source groups one source can affect "
            "every head. Give groups, the number of heads in each period."
        )
    if groups is not None and is_filtered:
        raise InputError(
            "Distances between periods depend on the rows of every source group, so one source "
            "could choose who votes. Give groups or distances, not both."
        )
    group_count = 1 if groups is None else validate_integer("groups", groups, 1)
    period_count, remainder = divmod(head_count, group_count)
    if remainder:
        raise InputError(
            f"groups is {group_count}, which does not divide the {head_count} heads. Give each "
            "period adjacent columns, one for each group, and let a missing head abstain."
        )
    return Timeline(
        period_count,
        group_count,
        min(validate_integer("coverage", coverage, 1), period_count),
        validate_integer("lag", lag, 0, _tempreg.MAX_LAG),
        min(lost_group_count, group_count),
    )


def _force_instruction_set(name: str) -> None:
    supported_names = _tempreg.list_instruction_sets()
    if name not in supported_names:
        choices = " or ".join(supported_names)
        raise InputError(f"TEMPREG_SIMD is {name!r}. On this processor, set it to {choices}.")
    _tempreg.use_instruction_set(name)


if _requested_name := os.environ.get("TEMPREG_SIMD"):
    _force_instruction_set(_requested_name)
