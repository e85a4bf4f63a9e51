"""The ingestion steps in order: read, plan, validate, and only then write."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tempreg.data.dataset import Dataset, read_dataset
from tempreg.data.rows import PeriodData
from tempreg.encoders.encoder import encode_period
from tempreg.ensemble.fitting import FitResult, fit_head
from tempreg.ensemble.label_votes import check_labels
from tempreg.errors import InputError
from tempreg.heads.factory import create_learner
from tempreg.io.reading import Data
from tempreg.lifecycle.configuration import apply_options, create_initial_state, reconcile_recipe
from tempreg.lifecycle.ingestion.sealing import RunPeriods, plan_sealing
from tempreg.lifecycle.ingestion.storage import (
    LocatedRows,
    RowHistory,
    locate_rows,
    read_trusted_rows,
    save_row_ledger,
    store_periods,
    store_trusted_rows,
)
from tempreg.lifecycle.results import InputReport
from tempreg.registry.model import ModelHandle, retry_on_conflict
from tempreg.registry.records.state import State
from tempreg.settings.learner import CustomEstimator
from tempreg.settings.recipe import LateRowOptions, PeriodRangeOptions, Recipe, VotingOptions

_MAX_MESSAGE_LENGTH = 300


@retry_on_conflict
def ingest_data(
    model: ModelHandle,
    data: Data,
    validation: Data | None,
    reference: Data | None,
    options: Mapping[str, Any],
) -> tuple[InputReport, RunPeriods]:
    """Read `data`, seal its finished periods, and store their encoded rows."""
    requested_recipe = Recipe.from_options(options)
    range_options = PeriodRangeOptions.from_options(options)
    stored_learners = [model.state.pinned.recipe.learner] if model.exists else []
    requested_recipe.check_learner_options(*stored_learners)
    stored_state = None
    recipe = requested_recipe
    voting = VotingOptions.from_options(options)
    late_row_options = LateRowOptions.from_options(options)
    if model.exists:
        stored_state = apply_options(reconcile_recipe(model.state, requested_recipe), options)
        recipe = stored_state.pinned.recipe
        voting = stored_state.voting
        late_row_options = stored_state.intake
    run_periods = RunPeriods.from_options(recipe, voting, late_row_options.settle, range_options)
    history = stored_state and RowHistory(model, stored_state)
    # A late row of any age may have to be encoded.
    has_late_rows = late_row_options.late_rows == "arrival" or (
        history and len(history.ledger.arrived)
    )
    skip_before = None
    if stored_state and not (has_late_rows or range_options.full_scan):
        # Read every period that is still open, and every one whose rows a head may need.
        open_periods = map(stored_state.pinned.parse_period, stored_state.open)
        skip_before = min(run_periods.first, stored_state.last_sealed_period + 1, *open_periods)
    retained_range = (None if has_late_rows else run_periods.first, run_periods.end)
    dataset = read_dataset(data, recipe, retained_range, skip_before=skip_before)
    reference_rows = read_trusted_rows(model, reference, dataset.schema, dataset)
    validation_rows = read_trusted_rows(model, validation, dataset.schema, dataset)
    window = run_periods.first.through(run_periods.end)
    if stored_state is None:
        voting_periods = run_periods.first.through(run_periods.end - voting.lag)
        check_labels(dataset.schema, dataset.list_spellings(voting_periods))
    state = stored_state or create_initial_state(dataset.schema, reference_rows, options)
    pinned = state.pinned
    if reference_rows is not None and reference_rows.digest != pinned.reference:
        raise InputError(
            f"--reference has the digest {reference_rows.digest}, and the stored recipe has "
            f"{pinned.reference or 'none'}. Leave it out, or change it with 'tempreg rebuild'."
        )

    history = history or RowHistory(model, state)
    plan = plan_sealing(history, dataset, range_options, run_periods)
    state, unstored = locate_rows(history, plan.state, plan.entries, dataset, window)
    check_estimator(model, state, dataset, unstored, reference_rows)

    encoder_notes = store_periods(model, pinned, dataset, unstored)
    state = save_row_ledger(model, state, plan.entries, plan.ledger)
    store_trusted_rows(model, pinned, reference_rows, "reference")
    store_trusted_rows(model, pinned, validation_rows, "validation")
    model.run.log_dataset(dataset)
    model.rename_run(run_periods.end)
    if validation_rows is not None:
        state = state.replace(validation=validation_rows.digest)
    model.append_event("seal", f"Sealed until {state.until}.", state, input=dataset.digest)
    input_report = InputReport(
        read=len(dataset) + len(dataset.rejected_rows) + dataset.repeats,
        repeats=dataset.repeats,
        used=sum(len(located.rows) for located in unstored),
        encoded=tuple(str(located.period) for located in unstored),
        set_aside=dataset.rejected_rows.by_reason,
        set_aside_labels=dataset.rejected_rows.by_label,
        set_aside_columns=dataset.rejected_rows.by_column,
        differences=plan.differences,
        open=state.open,
        newly_open=tuple(period for period in state.open if period not in history.state.open),
        settled=None if stored_state else pinned.recipe.describe_reading(),
        notes=(*dataset.notes, *encoder_notes),
    ).replace(**plan.dispositions)
    return input_report, run_periods


def check_estimator(
    model: ModelHandle,
    state: State,
    dataset: Dataset[Recipe] | None,
    unstored: Sequence[LocatedRows],
    reference: PeriodData | None,
) -> None:
    """Raise if the custom estimator of `state` cannot be loaded or, if it is new, fits no head.

    One window of the vote that fits, stores and loads is enough, so no single period can block a
    model. `unstored` locates the periods that are still in `dataset`. `reference` is not encoded.
    """
    pinned = state.pinned
    if not isinstance(pinned.recipe.learner, CustomEstimator):
        return
    learner = create_learner(pinned.recipe, model.runtime)
    if model.exists and model.state.pinned.key == pinned.key:
        return
    if reference is not None:
        reference = encode_period(reference, model.get_encoder(pinned))
    elif pinned.reference:
        reference = model.read_rows(pinned, pinned.reference)
    window = deque[PeriodData](maxlen=pinned.recipe.coverage)
    failure = None
    for data in _iterate_periods(model, state, dataset, unstored):
        window.appendleft(data)
        fit = fit_head(window, pinned.recipe, model.runtime, reference, learner)
        if any(fit.heads):
            return
        failure = failure or next((part for part in (*fit.groups, fit) if part.error), None)
    if failure:
        raise InputError(
            f"--learner {pinned.recipe.learner} makes no head of any period: "
            f"{_describe_failure(failure)}"
        ) from failure.error


def _iterate_periods(
    model: ModelHandle,
    state: State,
    dataset: Dataset[Recipe] | None,
    unstored: Sequence[LocatedRows],
) -> Iterator[PeriodData]:
    """Yield the encoded rows of each period of the vote, newest first."""
    located_by_period = {located.period: located for located in unstored}
    for period in reversed(state.schedule.list_periods(state.last_sealed_period)):
        digest = state.get_period_digest(period)
        if dataset is not None and (located := located_by_period.get(period)):
            yield encode_period(located.get_input_rows(dataset), model.get_encoder(state.pinned))
        elif digest and (stored := model.read_rows(state.pinned, digest)):
            yield stored


def _describe_failure(fit: FitResult) -> str:
    """Return the reason with the error's first line, unless the reason already includes it."""
    message = str(fit.error).strip().partition("\n")[0].rstrip(".")
    if message in str(fit.reason):
        return f"{fit.reason}."
    return f"{fit.reason}: {message[:_MAX_MESSAGE_LENGTH]}."
