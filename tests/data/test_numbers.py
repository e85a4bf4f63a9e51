import random

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from tempreg.data import numbers

SPECIAL_CELLS = ["nan", "-nan", "NaN(1)", "inf", "-Infinity", "+1", "+-1", "0x10", "1e999", "1f"]


def generate_cells(count):
    rng = random.Random(0)

    def generate_digits(max_length):
        return "".join(rng.choices("0123456789", k=rng.randrange(max_length + 1)))

    def generate_cell():
        exponent = rng.choice(["", "", "e", "E-", "e+"])
        parts = [
            rng.choice(["", "-"]),
            generate_digits(rng.choice([3, 12])),
            rng.choice(["", *".,"]),
        ]
        parts += [generate_digits(rng.choice([4, 12])), exponent, exponent and generate_digits(3)]
        parts.insert(rng.randrange(7), rng.choice([""] * 20 + [*" -+.,e%"]))
        return "".join(parts)

    return [generate_cell() for _ in range(count)]


@pytest.mark.parametrize("mark", ".,")
def test_cell_has_same_value_in_any_column(mark):
    cells = SPECIAL_CELLS + generate_cells(5_000)
    expected = numbers.to_float32(np.array([numbers._parse_number(c, mark, False) for c in cells]))
    expected[np.isinf(expected)] = np.inf
    together = numbers.read_numbers(pa.array(cells), mark)
    alone = np.concatenate([numbers.read_numbers(pa.array([cell]), mark) for cell in cells[:300]])
    for actual in (together, alone):
        assert_array_equal(np.where(np.isinf(actual), np.inf, actual), expected[: len(actual)])


@pytest.mark.parametrize(
    ("seconds", "cells"),
    [
        (93_784.5, ["1 days 02:03:04.500000", "1 day, 2:03:04.5", "P1DT2H3M4.5S", "26:03:04.5"]),
        (-3_600, ["-1 days +23:00:00", "-1 day, 23:00:00", "-01:00:00", "-PT1H", "P-1DT23H0M0S"]),
        (np.inf, ["90", "P", "PT", "1:60", "soon", "1 month"]),
        (np.nan, ["", "NaT", None]),
    ],
)
def test_duration_notations_are_parsed(seconds, cells):
    assert_array_equal(numbers.read_durations(pa.array(cells)), [seconds] * len(cells))
