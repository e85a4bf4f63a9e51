"""The demo: train on a stream, poison its last periods, retrain, and compare the predictions."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.dataset import Dataset, read_dataset
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.encoders import pin
from tempreg.ensemble.baseline import PooledBaseline
from tempreg.errors import InputError
from tempreg.evaluation.attack.plan import AttackPlan
from tempreg.evaluation.attack.poisoning import flip_labels
from tempreg.evaluation.tickets import generate_tickets
from tempreg.formatting import format_count
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import Data
from tempreg.io.writers.destinations import Destination, resolve_destination
from tempreg.io.writers.table import open_table_writer
from tempreg.lifecycle.predict import load
from tempreg.lifecycle.training import RegistryHeadStore
from tempreg.lifecycle.update import update
from tempreg.progress import track_progress
from tempreg.registry.mlflow.connection import use_temporary_registry
from tempreg.registry.model import open_model
from tempreg.result import Result
from tempreg.settings.commands import validate_options
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.evaluation import AttackOptions, AttackPeriodOptions
from tempreg.settings.recipe import Recipe, VotingOptions
from tempreg.settings.runtime import RuntimeOptions

VOTING = VotingOptions(size=12)
POISONED_PERIOD_COUNT = 3
COPY_COUNT = 6
"""The number of copies of each mislabelled row, enough to outnumber all clean rows."""
MAX_PERIOD_ROWS = 600
"""Larger periods are sampled, so that the run time does not depend on the file size."""

_TICKET_COLUMNS: dict[str, Any] = {"text": "text", "label": "team", "time": "date"}
_LINE_WIDTH = 88
_BAR_WIDTH = 24
_MAX_EXAMPLES = 3


class DemoScore(BaseModel, frozen=True):
    """One model's accuracy on the test rows, and the number of predictions that changed."""

    accuracy_clean: float
    accuracy_poisoned: float
    changed: int


class DemoExample(BaseModel, frozen=True):
    """A test row that the ordinary model predicts wrongly after the attack."""

    text: str
    label: str
    ordinary: str
    vote: str
    earliness: int
    """The radius that the clean deployment certified."""


class DemoResult(Result):
    """The predictions of an ordinary model and of tempreg, with and without an attack."""

    files: tuple[str, ...]
    """Empty for the generated tickets."""
    is_sample: bool
    unit: str
    periods: tuple[str, ...]
    test_period: str
    poisoned: int
    honest_rows: int
    forged_rows: int
    test_rows: int
    ordinary: DemoScore
    vote: DemoScore
    certified: int
    """The number of predictions that the clean deployment certified against this attack."""
    certified_changed: int
    examples: tuple[DemoExample, ...]

    @classmethod
    def from_predictions(
        cls,
        before: pd.DataFrame,
        after: pd.DataFrame,
        true_labels: NDArray[np.object_],
        *,
        texts: NDArray[np.object_],
        periods: Sequence[Period],
        poisoned_count: int,
        **fields: Any,
    ) -> Self:
        """Compare the predictions `before` and `after` the attack."""
        expected = _normalize_labels(true_labels)
        ordinary, vote = (
            np.array([_normalize_labels(predictions[column]) for predictions in (before, after)])
            for column in ("ordinary", "prediction")
        )
        earliness = before["certified_earliness"].to_numpy()
        is_certified = earliness >= poisoned_count
        is_flipped = (ordinary[0] == expected) & (ordinary[1] != expected)
        flipped_rows = np.flatnonzero(is_certified & is_flipped & (vote[0] == expected))
        _, first_indices = np.unique(expected[flipped_rows], return_index=True)
        first_per_label = flipped_rows[np.sort(first_indices)]
        examples = [
            DemoExample(
                text=texts[row],
                label=true_labels[row],
                ordinary=after["ordinary"].iloc[row],
                vote=after["prediction"].iloc[row],
                earliness=earliness[row],
            )
            for row in first_per_label[:_MAX_EXAMPLES]
        ]
        return cls(
            unit="period" if periods[0].unit == "index" else periods[0].unit,
            periods=tuple(map(str, periods)),
            test_period=str(periods[-1] + 1),
            poisoned=poisoned_count,
            test_rows=len(true_labels),
            ordinary=_compute_score(ordinary, expected),
            vote=_compute_score(vote, expected),
            certified=int(is_certified.sum()),
            certified_changed=int((is_certified & (vote[0] != vote[1])).sum()),
            examples=tuple(examples),
            **fields,
        )

    @property
    def ok(self) -> bool:
        """Whether every certificate held."""
        return not self.certified_changed

    def summary(self) -> str:
        """Describe the stream, the attack and its effect for a new user."""
        sections = (
            self._describe_stream(),
            self._describe_attack(),
            self._describe_scores(),
            self._describe_examples(),
            self._describe_certificates(),
        )
        return "\n\n".join(filter(None, map("\n".join, sections)))

    def _describe_stream(self) -> Iterator[str]:
        sample = "a sample of " if self.is_sample else ""
        origin = (
            f"rows, {sample}those in {', '.join(self.files[:3])}"
            if self.files
            else "generated support tickets (none is real) from several vendors, each labelled "
            "with the team that should answer it. Their topics drift"
        )
        yield from _format_paragraph(
            "The stream",
            f"{self.honest_rows:,} {origin}. An ordinary model, a logistic regression, is "
            f"retrained on all {len(self.periods)} {self.unit}s. tempreg registers one small head "
            f"for each {self.unit} in a temporary MLflow registry, and lets the heads vote.",
        )

    def _describe_attack(self) -> Iterator[str]:
        yield from _format_paragraph(
            "The attack",
            f"Someone takes over the last {self.poisoned} {self.unit}s and fills them with "
            f"{self.forged_rows:,} mislabelled rows. Both models are trained again.",
        )
        timeline = "o " * (len(self.periods) - self.poisoned) + "X " * self.poisoned
        yield f"\n    {self.periods[0]}  {timeline} {self.periods[-1]}    (X is poisoned)"

    def _describe_scores(self) -> Iterator[str]:
        yield f"Accuracy on the {self.test_rows:,} new rows of {self.test_period}"
        for name, score in (("ordinary model", self.ordinary), ("tempreg", self.vote)):
            yield f"  {name:16}clean     {_format_bar(score.accuracy_clean)}"
            changed = f"{format_count(score.changed, 'answer')} changed"
            yield f"  {'':16}poisoned  {_format_bar(score.accuracy_poisoned)}  {changed}"

    def _describe_examples(self) -> Iterator[str]:
        if self.examples:
            yield "After the attack"
        for example in self.examples:
            yield f'  "{textwrap.shorten(example.text, _LINE_WIDTH - 4, placeholder="...")}"'
            yield (
                f"      ordinary model: {example.ordinary:13} tempreg: {example.vote:13} "
                f"(was certified for {example.earliness} {self.unit}s)"
            )

    def _describe_certificates(self) -> Iterator[str]:
        verdict = (
            "None of them changed"
            if self.ok
            else f"{self.certified_changed:,} of them changed, which is a fault in tempreg"
        )
        yield from _format_paragraph(
            "The proof",
            f"Trained on the clean stream, tempreg certified {self.certified:,} of its "
            f"{self.test_rows:,} answers against any attack on the last {self.poisoned} "
            f"{self.unit}s, with any number of rows. {verdict}. A certificate says that an answer "
            "is stable, not that it is right.",
        )
        yield "\nNext, on your own data"
        yield "  tempreg update NAME --data FILE --text COLUMN --label COLUMN --time COLUMN"


def _normalize_labels(labels: Any) -> NDArray[np.object_]:
    return np.array([normalize_label(label or "") for label in labels], object)


def _compute_score(predictions: NDArray[np.object_], expected: NDArray[np.object_]) -> DemoScore:
    clean, poisoned = (predictions == expected).mean(axis=1)
    changed_count = int((predictions[0] != predictions[1]).sum())
    return DemoScore(accuracy_clean=clean, accuracy_poisoned=poisoned, changed=changed_count)


def _format_paragraph(title: str, text: str) -> list[str]:
    return [title, *textwrap.wrap(text, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")]


def _format_bar(fraction: float) -> str:
    return f"{'#' * round(fraction * _BAR_WIDTH):.<{_BAR_WIDTH}} {fraction:4.0%}"


def demo(data: Data | None = None, save: str | Path | None = None, **options: Any) -> DemoResult:
    """Poison a stream of texts, and show an ordinary model flip while certified predictions hold.

    Parameters
    ----------
    data : path or list of paths, optional
        Your own rows, with `text`, `label` and `time`. By default, generated support tickets.
    save : path, optional
        Also write the generated tickets to this file, to try the other commands on.
    """
    validate_options("demo", options)
    destination = None if save is None else resolve_destination(save)
    dataset = _load_dataset(data, destination, options)
    range_options = AttackPeriodOptions.from_options(options)
    plan = AttackPlan.from_options(dataset, AttackOptions(), range_options, VOTING)
    periods = [*plan.periods, plan.until + 1]
    # The canonical order is that of the digests, so the first rows are an unbiased sample.
    *clean, test_rows = (dataset[period].take(slice(MAX_PERIOD_ROWS)) for period in periods)
    flipped = [flip_labels(rows, plan.goal) for rows in clean[-POISONED_PERIOD_COUNT:] if len(rows)]
    poisoned = clean[:-POISONED_PERIOD_COUNT] + flipped * COPY_COUNT

    settings = pin(EncoderOptions.from_options(options)).get_explicit_options()
    settings |= RuntimeOptions.from_options(options).get_explicit_options()
    settings |= {
        "period": test_rows.period.unit,
        "labels": dataset.schema.labels,
        "until": str(plan.until),
    }
    with use_temporary_registry(), track_progress("Training twice", 2) as advance:
        before = _train_and_predict("clean", clean, test_rows.features, settings)
        advance(1)
        after = _train_and_predict("poisoned", poisoned, test_rows.features, settings)
    return DemoResult.from_predictions(
        before,
        after,
        _decode_labels(test_rows.labels),
        texts=np.asarray(test_rows.features.texts),
        files=() if data is None else dataset.files,
        periods=plan.periods,
        poisoned_count=POISONED_PERIOD_COUNT,
        honest_rows=sum(map(len, clean)),
        forged_rows=COPY_COUNT * sum(map(len, flipped)),
        is_sample=any(dataset.counts.get(p, 0) > MAX_PERIOD_ROWS for p in periods),
    )


def _load_dataset(
    data: Data | None, save: Destination | None, options: dict[str, Any]
) -> Dataset[Recipe]:
    recipe = Recipe.from_options(options)
    if data is not None:
        if save is not None or not recipe.text:
            raise InputError("With --data, give --text, --label and --time, and no --save.")
        return read_dataset(data, recipe)
    if DatasetSchema.from_options(options).get_explicit_options():
        raise InputError("Options on columns describe a file of your own. Give it with --data.")
    tickets = generate_tickets()
    if save is not None:
        with open_table_writer(save) as write:
            write(pa.Table.from_pandas(tickets, preserve_index=False))
    return read_dataset(tickets, recipe.replace(**_TICKET_COLUMNS))


def _train_and_predict(
    name: str, stream: list[PeriodData], test_features: Features, settings: dict[str, Any]
) -> pd.DataFrame:
    """Return the champion's certified predictions, with an ``ordinary`` model's as a column."""
    rows = pd.concat(
        pd.DataFrame(
            {
                "text": data.features.texts,
                "team": _decode_labels(data.labels),
                "date": str(data.period),
            }
        )
        for data in stream
    )
    update(
        name,
        rows,
        **_TICKET_COLUMNS,
        **settings,
        **VOTING.get_explicit_options(),
        integer_labels=False,
        allow_partial=True,
    )
    runtime_options = RuntimeOptions.from_options(settings).get_explicit_options()
    predictions = load(name, **runtime_options).predict(test_features.texts)

    # The baseline on all the periods at once, from the features that the update stored.
    with open_model(name, "demo", settings) as model:
        state = model.state
        periods = sorted(map(state.pinned.parse_period, state.seals))
        baseline = PooledBaseline(RegistryHeadStore(model, state.pinned))
        ordinary = baseline.build_ensemble(
            state.get_period_digest, periods, None, state.last_sealed_period
        )
        if not ordinary.heads:
            reason = ordinary.slots[0].reason
            raise InputError(f"No model can be fitted ({reason}). Give the demo more rows.")
        votes = ordinary.compute_votes(model.get_encoder(state.pinned).encode(test_features))[:, 0]
    return predictions.assign(ordinary=np.array(ordinary.spellings, object)[votes])


def _decode_labels(labels: CategoricalColumn) -> NDArray[np.object_]:
    return np.array([labels.spellings[name] for name in labels.names], np.object_)[labels.codes]
