"""Rows in, certified predictions out: the same for Python, the command line and HTTP."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.internals import create_dataframe_from_blocks

from tempreg.compute.parallel import map_distributed
from tempreg.data.conversion import UnreadableCells, read_batch
from tempreg.data.features import Features
from tempreg.data.rejected_rows import RowError
from tempreg.data.schema import FeatureColumns
from tempreg.encoders import Encoder
from tempreg.ensemble.predictions import PREDICTION, build_prediction_columns
from tempreg.heads.categories import collect_known_categories
from tempreg.io.cells import to_plain_array
from tempreg.io.chunk import Chunk
from tempreg.io.columns import find_column_indices
from tempreg.registry.records.deployment import Deployment, verify_encoder_bundle
from tempreg.registry.request_rows import build_table
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.keywords import PredictorPredictKeywords
from tempreg.settings.prediction import PredictOptions
from tempreg.settings.runtime import RuntimeOptions

_logger = logging.getLogger(__name__)


class Predictor:
    """A deployment with its encoder. Threads may share one.

    Attributes
    ----------
    manifest
        The recipe, the periods and where each head came from.
    ensemble
        The heads and their vote.
    known_categories
        The categories that the voting heads know.
    """

    def __init__(self, deployment: Deployment, runtime: RuntimeOptions, bundle: Path | None = None):
        self.manifest = deployment.manifest
        self.ensemble = replace(deployment.ensemble, runtime=runtime)
        self._recipe = self.manifest.pinned.recipe
        self._encoder = Encoder(self._recipe, runtime, bundle)
        self.known_categories = collect_known_categories(
            self.ensemble.voting_heads,
            len(FeatureColumns.from_schema(self._recipe).categorical),
        )
        labels = map(int, self.ensemble.labels) if self.integer_labels else self.ensemble.spellings
        self._label_values = np.array([*labels, None], object)  # Label index -1 gives None.
        if bundle:  # The directory may be deleted after this call.
            self.warm_up()

    @classmethod
    def load(cls, directory: Path, runtime: RuntimeOptions) -> Self:
        """Read the deployment that is stored in `directory`."""
        deployment = Deployment.load(directory)
        bundle = verify_encoder_bundle(directory) if deployment.manifest.bundled else None
        return cls(deployment, runtime, bundle)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the input columns."""
        return self._recipe.inputs

    @property
    def labels(self) -> list[Any]:
        """The possible predictions. A detector has the negative label, then the positive one."""
        return list(self._label_values[:-1])

    @property
    def integer_labels(self) -> bool:
        """Whether predictions are integers rather than text."""
        return self.ensemble.integer_labels

    @document_options("Predictor.predict")
    def predict(self, rows: Any, **options: Unpack[PredictorPredictKeywords]) -> pd.DataFrame:
        """Predict and certify.

        Parameters
        ----------
        rows : DataFrame, list or array
            A DataFrame with the model's columns; or texts, records, or a matrix in their order.
        **options
            See docs/options.md, or ``help()`` on this function, which lists each one.

        Returns
        -------
        DataFrame
            A row for each row: ``prediction``, None if it is withheld or no head votes, then
            ``certified_earliness``, ``certified_duration`` and ``certified_periods``. Source
            groups add ``certified_sources``, and a detector adds ``score``.

        Raises
        ------
        InputError
            If no value of a column can be read, or no value of a categorical column is known.
            Otherwise the logger ``tempreg`` warns of each column's unreadable and unknown values.

        Examples
        --------
        >>> tempreg.load("tickets").predict(["I was charged twice."], min_earliness=2)
        """
        predict_options = _parse_options(**options)
        columns = self.build_columns(self.compute_outputs(rows), predict_options)
        has_index = isinstance(rows, pd.DataFrame | pd.Series)
        row_index = rows.index if has_index else pd.RangeIndex(len(columns[PREDICTION]))
        # From blocks, pandas infers no types. Inference would turn None into NaN, which MLflow's
        # server writes as invalid JSON, and take a tenth of the time of a one-row request.
        blocks = [
            (self._cast_integer_labels(values)[None], np.array([index]))
            for index, values in enumerate(columns.values())
        ]
        header = _build_header(*columns).view()
        predictions: pd.DataFrame = create_dataframe_from_blocks(blocks, row_index, header)
        return predictions

    def warm_up(self) -> None:
        """Load the encoder and the heads now, instead of on the first request."""
        blank_row = self.encode_texts(self.read_rows(dict.fromkeys(self.columns, "")))
        self.ensemble.compute_outputs(
            blank_row.take(slice(0))
        )  # A custom estimator may reject that row.

    def compute_votes(self, rows: Any) -> NDArray[np.int32]:
        """Return every head's vote on each of `rows`."""
        return self.ensemble.convert_to_votes(self.compute_outputs(rows))

    def compute_outputs(self, rows: Any) -> NDArray[Any]:
        """Return every head's vote on each of `rows`, or a detector's scores."""
        return self.ensemble.compute_outputs(self.encode_texts(self.read_rows(rows)))

    def read_rows(self, rows: Any) -> Features:
        """Return the features of `rows`, which have any shape that `predict` accepts."""
        table = build_table(rows, self._recipe)
        features, unreadable = read_batch(table, self._recipe, self.known_categories)
        unreadable.check(self._recipe, "the input")
        for warning in unreadable.describe():
            _logger.warning(warning)
        return features

    def encode_texts(self, features: Features) -> Features:
        """Replace the texts of `features` by their embeddings."""
        return self._encoder.encode(features)

    def compute_chunk_outputs(
        self, chunks: Iterable[Chunk]
    ) -> Iterator[tuple[Chunk, NDArray[Any], UnreadableCells]]:
        """Yield each chunk of a file with the heads' outputs, computed by the runtime's engine.

        No head votes on a malformed row. The caller sums and checks the unreadable cells.
        """
        return map_distributed(self._vote_on_chunk, chunks, self._encoder.runtime)

    def _vote_on_chunk(self, chunk: Chunk) -> tuple[Chunk, NDArray[Any], UnreadableCells]:
        columns = list(chunk.columns.values())
        indices = find_column_indices(list(chunk.columns), self.columns, chunk.file)
        table = pa.table([to_plain_array(columns[index]) for index in indices], names=self.columns)
        is_valid = chunk.errors == RowError.NONE
        if not is_valid.all():
            table = table.take(np.flatnonzero(is_valid))
        features, unreadable = read_batch(table, self._recipe, self.known_categories)
        outputs = self.ensemble.create_abstentions(len(chunk))
        outputs[is_valid] = self.ensemble.compute_outputs(self.encode_texts(features))
        return chunk, outputs, unreadable

    def build_columns(
        self, outputs: NDArray[Any], options: PredictOptions
    ) -> dict[str, NDArray[Any]]:
        """Return the result columns for the heads' `outputs`. Label columns have dtype object."""
        return build_prediction_columns(self.ensemble, outputs, options, self._label_values)

    def _cast_integer_labels(self, values: NDArray[Any]) -> NDArray[Any]:
        is_integer = values.dtype == object and self.integer_labels and None not in values
        return values.astype(np.int64) if is_integer else values

    def __repr__(self) -> str:
        first, last = self.manifest.period_range
        return (
            f"Predictor({len(self.ensemble.voting_columns)} heads on {first}..{last}, "
            f"{len(self.ensemble.labels)} labels, from {', '.join(self.columns)})"
        )


@lru_cache
def _parse_options(**options: Any) -> PredictOptions:
    validate_options("Predictor.predict", options)
    return PredictOptions.from_options(options)


@lru_cache
def _build_header(*names: str) -> pd.Index[str]:
    return pd.Index(names)
