"""Generated inputs of awkward shapes, each at any multiple of its small size."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import tempreg

PERIODS = 14


@dataclass(frozen=True)
class Shape:
    """Rows with the columns date, label, vendor and id, and the options that read the rest."""

    rows: pd.DataFrame
    options: dict
    periods: list


def generate_texts(rows, repeat):
    tickets = tempreg.generate_tickets(periods=PERIODS, rows_per_period=rows)
    words = [tickets["text"].sample(frac=1, random_state=n).to_numpy() for n in range(1, repeat)]
    tickets["text"] = [" ".join(parts) for parts in zip(tickets["text"], *words, strict=True)]
    table = tickets.rename(columns={"team": "label"}).assign(id=tickets.index)
    months = pd.period_range("2023-01", periods=PERIODS, freq="M")
    return Shape(table, {"text": "text"}, list(map(str, months)))


def generate_table(rows, columns, classes, sources=5, periods=PERIODS, unit="month"):
    rng = np.random.default_rng(0)
    count = rows * periods
    label = rng.integers(classes, size=count)
    centres = rng.normal(size=(classes, columns)) * (4 * np.log(classes) / columns) ** 0.5
    names = [f"x{n}" for n in range(columns)]
    values = (centres[label] + rng.normal(size=(count, columns))).astype(np.float32)
    step = "M" if unit == "month" else "h"
    starts = np.datetime64("2023-01", step) + np.arange(periods).astype(f"m8[{step}]")
    popularity = 1 / np.arange(1, sources + 1)
    frame = pd.DataFrame(values, columns=names).assign(
        label=[f"class {n}" for n in label],
        date=np.repeat(starts.astype("M8[s]"), rows),
        vendor=rng.choice(sources, count, p=popularity / popularity.sum()),
        id=np.arange(count),
    )
    options = {"features": names, "period": unit} | ({"source": "vendor"} if sources > 5 else {})
    return Shape(frame, options, list(map(str, starts)))


def add_options(shape, **options):
    return replace(shape, options=shape.options | options)


def generate_mixed_inputs(rows):
    shape = generate_texts(rows, 1)
    shape.rows["length"] = shape.rows["text"].str.len()
    return add_options(shape, features=["length", "vendor"])


SHAPES = {
    "short texts": lambda scale: generate_texts(60 * scale, 1),
    "long texts": lambda scale: generate_texts(15 * scale, 12),
    "wide table": lambda scale: generate_table(200 * scale, 500, 5),
    "hourly": lambda scale: generate_table(40 * scale, 8, 3, periods=50, unit="hour"),
    "2 classes": lambda scale: generate_table(5000 * scale, 8, 2),
    "1,000 classes": lambda scale: generate_table(1500 * scale, 64, 1000),
    "tiny sources": lambda scale: generate_table(2000 * scale, 16, 5, sources=2000),
    "detector": lambda scale: add_options(generate_table(500 * scale, 12, 10), positive="class 0"),
    "source groups": lambda scale: add_options(
        generate_table(500 * scale, 12, 4, sources=20), source_groups=3, positive="class 0"
    ),
    "forest": lambda scale: generate_table(100 * scale, 12, 4),
    "own estimator": lambda scale: add_options(
        generate_table(500 * scale, 12, 4), learner="sklearn.linear_model:LogisticRegression"
    ),
    "text and columns": lambda scale: generate_mixed_inputs(10 * scale),
}
