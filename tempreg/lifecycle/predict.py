"""`load` and `predict`: load a deployment, and write certified predictions for input rows."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field

from tempreg.data.conversion import UnreadableCells
from tempreg.data.rejected_rows import RowError
from tempreg.ensemble.predictions import PREDICTION, SCORE
from tempreg.errors import InputError, TempregError
from tempreg.formatting import (
    POISONED_PERIODS_BY_THREAT,
    format_count,
    format_list,
    get_period_noun,
)
from tempreg.io.chunk import Chunk, ReadOptions
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import Data, create_no_rows_error, read_chunks
from tempreg.io.writers.destinations import Destination, resolve_destination
from tempreg.io.writers.table import open_table_writer
from tempreg.progress import track_progress
from tempreg.registry.mlflow.connection import STORE_ERRORS
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle, open_model
from tempreg.registry.predictor import Predictor
from tempreg.registry.records.state import CHAMPION, ERASED
from tempreg.result import Result
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.dataset import DecodingOptions, InputOptions
from tempreg.settings.keywords import LoadKeywords, PredictKeywords
from tempreg.settings.prediction import PredictOptions


class Predictions(Result):
    """The row counts and warnings of `predict`."""

    name: str
    version: int
    output: Path | str
    """The file or, without any password, the URL."""
    rows: int
    unanswered: int
    """Rows that are malformed, whose prediction was withheld, or on which no head voted."""
    certified: Mapping[str, int]
    """For each radius, the number of rows on which it is at least 1."""
    flagged: int | None = None
    """The number of rows that a detector predicts as positive."""
    malformed: int = 0
    """Rows that their file's format does not allow. They are written, with no prediction."""
    unreadable: Mapping[str, int] = {}
    """For each column that has any, the cells that could not be read and counted as missing."""
    unknown_categories: Mapping[str, int] = {}
    """For each column that has any, the cells whose category no voting head was trained on."""
    warnings: tuple[str, ...] = ()
    unit: str = Field("period", exclude=True)
    """The noun for a period in the summary, such as ``month``."""

    def summary(self) -> str:
        """Format the row counts and the certified fractions."""
        fractions = {name: count / max(self.rows, 1) for name, count in self.certified.items()}
        unanswered = f" {self.unanswered:,} have no prediction." if self.unanswered else ""
        lines = [
            f"Wrote {format_count(self.rows, 'row')} to {self.output}, predicted by {self.name} "
            f"version {self.version}.{unanswered}",
            f"Share of rows whose prediction survives one or more poisoned {self.unit}s:",
        ]
        for threat, fraction in fractions.items():
            if periods := POISONED_PERIODS_BY_THREAT.get(threat):
                lines.append(f"  {fraction:6.1%}  {periods} (certified_{threat})")
        if "sources" in fractions:
            share = fractions["sources"]
            lines.append(f"{share:.1%} survive one or more dishonest sources (certified_sources).")
        if self.flagged is not None:
            lines.insert(1, f"It flags {self.flagged:,} of them as positive.")
        return "\n".join([*lines, *self.warnings])


@dataclass
class WriteStatistics:
    """The row count of `write_predictions`, and the errors in those rows."""

    row_count: int = 0
    error_counts: Counter[RowError] = field(default_factory=Counter)
    first_error_locations: dict[RowError, str] = field(default_factory=dict)
    cells: UnreadableCells = field(default_factory=UnreadableCells)
    notes: dict[str, None] = field(default_factory=dict)

    def add_chunk(self, chunk: Chunk, cells: UnreadableCells) -> None:
        """Count the rows of `chunk`, and its unreadable `cells`."""
        self.row_count += len(chunk)
        self.cells.add(cells)
        self.notes |= dict.fromkeys(chunk.notes)
        for error in map(RowError, np.unique(chunk.errors[chunk.errors != RowError.NONE]).tolist()):
            lines = chunk.lines[chunk.errors == error].tolist()
            self.error_counts[error] += len(lines)
            location = f"line {lines[0]} of {chunk.file}"
            if lines[0] in chunk.error_columns:
                location = f"column {chunk.error_columns[lines[0]]!r} in {location}"
            self.first_error_locations.setdefault(error, location)

    def format_warnings(self) -> list[str]:
        """Return the readers' notes, and a warning for each type of row or cell error."""
        errors = [
            f"No prediction for {format_count(count, 'row')} with {error.reason}, such as "
            f"{self.first_error_locations[error]}. {error.remedy}"
            for error, count in self.error_counts.items()
        ]
        return [*self.notes, *errors, *self.cells.describe()]


@document_options("load")
def load(name: str, version: int | str = CHAMPION, **options: Unpack[LoadKeywords]) -> Predictor:
    """Load a deployment.

    Parameters
    ----------
    name : str
        The name of the registered model.
    version : int or str, default "champion"
        A deployment's version number or alias.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Warns
    -----
    UserWarning
        If the deployment was trained on rows that have since been revoked, banned or replaced.

    Examples
    --------
    >>> tempreg.load("tickets").predict(["I was charged twice."])
    """
    validate_options("load", options)
    with open_model(name, "load", options) as model:
        deployment = model.resolve_version(version)
        predictor = load_predictor(model, deployment)
        messages = _check_withdrawn_rows(model, deployment, predictor)
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return predictor


@document_options("predict")
def predict(
    name: str,
    data: Data,
    output: str | Path,
    *,
    version: int | str = CHAMPION,
    **options: Unpack[PredictKeywords],
) -> Predictions:
    """Write each input row with its prediction and certificates.

    Rows are streamed in order, and `output` is created only when it is complete. A read-only store
    is sufficient: the run is then not logged.

    Parameters
    ----------
    name : str
        The name of the registered model.
    data : path, URL, list of those, or table
        The rows: files, directories, globs or URLs. In Python, also a DataFrame or any object that
        exports an Arrow stream.
    output : path or URL
        The file to write, whose suffix chooses the format, or a Delta or SQL table to append to.
    version : int or str, default "champion"
        A deployment's version number or alias.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.predict("tickets", "new.csv", "predictions.csv")
    """
    validate_options("predict", options)
    destination = resolve_destination(output, inputs=[data])
    predict_options = PredictOptions.from_options(options)
    input_options = InputOptions.from_options(options)
    counts = Counter[str]()
    with open_model(name, "predict", options) as model:
        deployment = model.resolve_version(version)
        predictor = load_predictor(model, deployment)
        messages = _check_withdrawn_rows(model, deployment, predictor)

        def build_columns(outputs: NDArray[Any]) -> Mapping[str, NDArray[Any]]:
            columns = predictor.build_columns(outputs, predict_options)
            radius_names = [name for name in columns if name.startswith("certified_")]
            counts.update({name: int(np.count_nonzero(columns[name])) for name in radius_names})
            if SCORE in columns:
                counts.update(flagged=int(np.sum(columns[PREDICTION] == predictor.labels[-1])))
            counts.update(unanswered=int(np.sum(columns[PREDICTION] == None)))  # noqa: E711
            return columns

        statistics = write_predictions(
            predictor, data, destination, build_columns, input_options, input_options.query
        )
    messages += statistics.format_warnings() + destination.warnings
    counts["malformed"] = statistics.error_counts.total()
    counts["unreadable"] = statistics.cells.counts.total()
    counts["unknown_categories"] = statistics.cells.unknown_counts.total()
    try:
        with open_model(name, "predict", options) as model:
            model.run.log_params({"version": deployment.number, "output": destination.name})
            model.run.log_metrics({"rows": statistics.row_count, **counts})
    except TempregError as error:
        cause = _format_root_cause(error)
        messages.append(f"The output is complete, but this run was not logged to MLflow: {cause}.")
    return Predictions(
        name=name,
        version=deployment.number,
        output=destination.location,
        rows=statistics.row_count,
        unanswered=counts["unanswered"],
        certified={
            name.removeprefix("certified_"): row_count
            for name, row_count in counts.items()
            if name.startswith("certified_")
        },
        flagged=counts.get("flagged"),
        malformed=counts["malformed"],
        unreadable=dict(statistics.cells.counts),
        unknown_categories=dict(statistics.cells.unknown_counts),
        warnings=tuple(messages),
        unit=get_period_noun(predictor.manifest.pinned.recipe.period),
    )


def _check_withdrawn_rows(model: ModelHandle, version: Version, predictor: Predictor) -> list[str]:
    """Return a warning if a deployment was trained on withdrawn rows. A copy has no event log."""

    def find_causes(digests: Iterable[str]) -> list[str]:
        return [cause for cause in model.state.find_unsafe_causes(digests) if cause != ERASED]

    deployment = f"{model.name} version {version.number}"
    try:
        causes = find_causes(predictor.manifest.inputs) if model.exists else []
    except (TempregError, OSError, *STORE_ERRORS) as error:  # Predicting needs no history.
        cause = _format_root_cause(error)
        return [f"Could not check whether {deployment} holds revoked rows: {cause}."]
    if not causes:
        return []
    periods = [slot.period for slot in predictor.manifest.slots if find_causes(slot.inputs)]
    return [
        f"{deployment} was trained on rows that have since been {' or '.join(causes)}, in "
        f"the heads for {format_list(periods)}. Its certificates count those periods as clean, so "
        "they overstate how much more poison it survives. Use a version made without them: "
        f"'tempreg promote {model.name}' makes the newest one the champion."
    ]


def _format_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0].rstrip(".")


def load_predictor(model: ModelHandle, version: Version) -> Predictor:
    """Load the deployment `version` of `model`."""
    with model.deployments.version_store.open_files(version) as directory:
        return Predictor.load(directory, model.runtime)


def write_predictions(
    predictor: Predictor,
    data: Data,
    output: str | Path | Destination,
    build_columns: Callable[[NDArray[Any]], Mapping[str, NDArray[Any]]],
    decoding: DecodingOptions,
    query: str | None = None,
) -> WriteStatistics:
    """Copy `data` to `output`, adding the result of `build_columns` on the heads' outputs."""
    label_type = pa.int64() if predictor.integer_labels else pa.string()
    recipe = predictor.manifest.pinned.recipe
    overrides = DecodingOptions.from_options(decoding.get_explicit_options())
    decoding = recipe.replace(**overrides.get_explicit_options())
    read_options = ReadOptions(
        predictor.columns, reads_all_columns=True, decoding=decoding, query=query
    )
    chunks = (piece for chunk in read_chunks(data, read_options) for piece in chunk.split())
    statistics = WriteStatistics()
    cells_by_file = defaultdict[str, UnreadableCells](UnreadableCells)
    with (
        open_table_writer(output, data) as write_table,
        track_progress("Predicting", None) as advance_progress,
    ):
        for chunk, outputs, unreadable_cells in predictor.compute_chunk_outputs(chunks):
            columns = {
                name: chunk.originals.get(name, cells)
                for name, cells in chunk.columns.items()
                if name not in chunk.derived
            }
            input_names = set(map(normalize_label, columns))
            for name, values in build_columns(outputs).items():
                if normalize_label(name) in input_names:
                    raise InputError(f"The input already has a column {name!r}. Rename or drop it.")
                data_type = label_type if values.dtype == object else None
                columns[name] = pa.array(values, data_type, from_pandas=True)
            write_table(pa.table(columns))
            statistics.add_chunk(chunk, unreadable_cells)
            cells_by_file[chunk.file].add(unreadable_cells)
            advance_progress(len(chunk))
        if not cells_by_file:
            raise create_no_rows_error(data)
        # A partition may contain only a new category, so categories are checked over all files.
        for file, unreadable_cells in cells_by_file.items():
            replace(unreadable_cells, unknown_counts=Counter()).check(recipe, file)
        statistics.cells.check(recipe, format_list(cells_by_file))
    return statistics
