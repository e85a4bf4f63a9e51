"""The predictions of the user's current model, from one more column of the input."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.dataset import Dataset
from tempreg.data.numbers import read_numbers
from tempreg.data.period import Period
from tempreg.ensemble.metrics import Scores
from tempreg.errors import InputError
from tempreg.evaluation.backtest.plan import Timeline
from tempreg.io.cells import format_cells
from tempreg.io.chunk import ReadOptions
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import Data, read_chunks
from tempreg.settings.recipe import Recipe

_MAX_MISSING_FRACTION = 0.05
"""Missing predictions count as wrong, so more of them would bias the comparison."""


@dataclass(frozen=True, eq=False)
class CurrentPredictions:
    """For each test period, a value for each of its rows."""

    labels: Sequence[NDArray[np.object_]]
    """Normalised, and empty where there is none."""
    scores: Sequence[Scores] | None
    """For a detector. NaN is missing."""
    is_ranking: bool
    """False if `scores` only encode the two labels, as 0 and 1."""
    missing_count: int

    @classmethod
    def from_column(
        cls, data: Data, column: str, dataset: Dataset[Recipe], timeline: Timeline
    ) -> Self:
        """Read `column` for the test rows of `timeline`."""
        test_periods = timeline.test_periods
        schema = dataset.schema
        texts = _read_test_cells(data, column, dataset, test_periods)
        unique_texts, codes = np.unique(np.array(texts, object), return_inverse=True)
        labels = np.array([normalize_label(text) for text in unique_texts], object)
        test_labels = {
            name
            for period in test_periods
            for name in dataset.get_rows_without_inputs(period).labels.names
        }
        is_missing = labels == ""
        scores = None
        is_ranking = False
        is_label = np.array([label in test_labels for label in labels])
        if schema.positive is not None:
            numbers = _parse_scores(unique_texts.tolist())
            scores = (labels == normalize_label(schema.positive)).astype(np.float64)
            if not np.isinf(numbers).any() and not is_label[~np.isnan(numbers)].all():
                is_missing = np.isnan(numbers)
                is_label = ~np.isnan(numbers)
                is_ranking = not set(numbers[is_label]) <= {0, 1}
                scores = numbers
            elif (
                is_label[codes].mean() < 0.5
            ):  # Scores with a few non-numeric cells are not labels.
                is_label[:] = False
            scores[is_missing] = np.nan
        if (missing_count := int(is_missing[codes].sum())) > _MAX_MISSING_FRACTION * len(codes):
            raise InputError(
                f"The column {column!r} is empty in {missing_count:,} of the {len(codes):,} "
                "test rows. Use --start and --until to test only the periods that it covers."
            )
        if not is_label.any():
            expected = "labels" if schema.positive is None else "labels, or else only numbers"
            raise InputError(
                f"The column {column!r} does not hold predictions of {schema.label!r}. Give "
                f"--current-predictions a column of the same {expected}."
            )
        ends = np.cumsum([dataset.counts[period] for period in test_periods])
        pairs = zip(test_periods, np.split(codes, ends[:-1]), strict=True)
        by_period = [rows[timeline.get_scored_rows(period)] for period, rows in pairs]
        period_scores = None if scores is None else [scores[rows] for rows in by_period]
        return cls([labels[rows] for rows in by_period], period_scores, is_ranking, missing_count)


def _parse_scores(texts: list[str]) -> Scores:
    """Parse scores. They have no thousands separator, so a comma is a decimal mark."""
    column = pa.array([text.replace(",", ".") for text in texts], pa.large_string())
    return read_numbers(column, ".").astype(np.float64)


def _read_test_cells(
    data: Data, column: str, dataset: Dataset[Recipe], test_periods: Sequence[Period]
) -> list[str]:
    """Read `data` again, and look up each test row's `column` by its file and line."""
    schema = dataset.schema
    label = str(dataset.schema.label)
    columns = list(filter(None, dict.fromkeys([label, schema.time, schema.source, column])))
    read_options = ReadOptions(
        columns,
        False,
        schema,
        label=label,
        time=schema.time,
        source=schema.source,
        query=schema.query,
    )
    # The annotations of one record share its line, so the label is part of the key.
    predictions: defaultdict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for chunk in read_chunks(data, read_options):
        names = map(normalize_label, format_cells(chunk.columns[label]))
        keys = zip(chunk.lines.tolist(), names, strict=True)
        predictions[chunk.file].update(zip(keys, format_cells(chunk.columns[column]), strict=True))
    cells = []
    for period in test_periods:
        labels = dataset.get_rows_without_inputs(period).labels
        for row, code in enumerate(labels.codes.tolist()):
            file, line = dataset.get_row_location(period, row)
            if (cell := predictions[file].get((line, labels.names[code]))) is None:
                raise InputError(
                    f"{file} returned its rows in another order when it was read for "
                    "--current-predictions. Export it to a file, and give that."
                )
            cells.append(cell)
    return cells
